"""MovieLens ratings (GroupLens) in any of their layouts, for predicting liked movies or the rating."""

import dataclasses
import os
import posixpath
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from monolith_torch.data.blocks import naming
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.formats.dialect import Dialect
from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.listing import list_files
from monolith_torch.data.formats.parsed import ColumnSelection, ParsedChunk
from monolith_torch.data.formats.reading import read_chunks
from monolith_torch.data.formats.schemas import concatenate
from monolith_torch.data.loading import Loader
from monolith_torch.errors import InputError
from monolith_torch.features import Bag, Features, Id, Label, Lookup
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.values import read_numbers
from monolith_torch.features.labels import REGRESSION
from monolith_torch.features.pipeline import Labels
from monolith_torch.features.ragged import Ragged, offsets_of
from monolith_torch.features.specs import is_finite
from monolith_torch.io import Location, StoragePath

LIKED_FROM = 3.5

_HOME = "https://files.grouplens.org/datasets/movielens"
_NAMES = ("ml-100k", "ml-1m", "ml-10m", "ml-20m", "ml-25m", "ml-32m", "ml-latest-small", "ml-latest")
_RATING_FILES = ("ratings.csv", "ratings.dat", "u.data")
_RATING_COLUMNS = ("user_id", "movie_id", "rating", "timestamp")
_OTHER_SCALE = (
    "a rating is from 0 to 5, not {}; for another scale, use data=files with data.names and data.delimiter"
)
_USER_COLUMNS = ("gender", "age", "occupation", "zip")
_GENRE_FLAGS = [f"genre{number}" for number in range(19)]


def _old_dialect(delimiter: str, *names: str) -> Dialect:
    return Dialect(names, delimiter, quote=None, encoding="latin-1", is_fixed=True)


_MOVIE_FILES = {
    "movies.csv": Dialect(is_fixed=True),
    "movies.dat": _old_dialect("::", "movie_id", "title", "genres"),
    "u.item": _old_dialect("|", "movie_id", "title", "released", "on_video", "url", *_GENRE_FLAGS),
}
_USER_FILES = {
    "users.dat": _old_dialect("::", "user_id", "gender", "age", "occupation", "zip"),
    "u.user": _old_dialect("|", "user_id", "age", "gender", "occupation", "zip"),
}


def movielens(
    path: Location,
    *,
    side_features: bool | Sequence[str] = False,
    labels: Labels = ("liked",),
    drop_ratings: Sequence[float] = (),
    group: str | None = None,
) -> Dataset:
    """Load the ratings of any MovieLens release.

    The features are `user_id` and `movie_id`, and the timestamp is `timestamp`.

    Args:
        path: A MovieLens zip, folder or ratings file, or the name of a release to download, such as `ml-1m`.
        side_features: Whether to add MovieLens's genres and, if present, the user's gender, age and
            occupation. A list selects among `genres`, `gender`, `age`, `occupation` and `zip`.
        labels: What to predict: `liked` is a rating of 3.5 or more, and `rating` is a regression. A `Label`
            may read either column.
        drop_ratings: The MovieLens ratings whose rows are left out, such as `[3]`.
        group: The id column, such as `user_id`, within which grouped metrics such as `gauc` are computed.

    Returns:
        One row for each rating, in the order of the file.

    Raises:
        InputError: If the ratings cannot be found or downloaded, a rating is not between 0 and 5, or the
            release lacks a requested side feature.
    """
    ratings, files = _release(path)
    if not isinstance(drop_ratings, list | tuple) or not all(map(is_finite, drop_ratings)):
        raise InputError(f"drop_ratings is a list of numbers such as [3], not {drop_ratings!r}")
    ids: list[str | Lookup] = ["user_id", "movie_id", *_side_features(ratings, files, side_features)]
    rating = Label("rating", kind=REGRESSION)
    loader = Loader(Features(ids, labels=labels, timestamp="timestamp", group=group, label_specs=[rating]))
    wanted = ColumnSelection(_RATING_COLUMNS, ids=_RATING_COLUMNS[:2], no_fractions=_RATING_COLUMNS[:2])
    chunks = read_chunks(ratings, wanted, ratings_dialect(ratings) or Dialect(is_fixed=True))
    labelled = (_labelled(chunk, drop_ratings) for chunk in chunks)
    loader.add_chunks(chunk for chunk in labelled if len(chunk.table))
    return loader.dataset(os.fspath(path), "movielens")


def ratings_dialect(file: File) -> Dialect | None:
    """The dialect of a file that starts with a rating, as u.data and ratings.dat do; otherwise None."""
    found = re.match(rb"(?:\xef\xbb\xbf)?\s*\d+(::|[\t,;])\d+\1[\d.]+\1\d", file.head().replace(b'"', b""))
    return (
        Dialect(_RATING_COLUMNS, found[1].decode(), is_fixed=True)
        if found and file.format == "text"
        else None
    )


def _labelled(chunk: ParsedChunk, drop_ratings: Sequence[float] = ()) -> ParsedChunk:
    columns = RawColumns(chunk.select(_RATING_COLUMNS))
    with chunk.naming():
        ratings = read_numbers(columns, "rating")
        bad = ~((ratings >= 0) & (ratings <= 5))
        columns.reject("rating", bad, _OTHER_SCALE, columns.column("rating"))
        columns.raise_first()
    table = columns.raw.append_column("liked", pa.array((ratings >= LIKED_FROM).astype(np.int8)))
    return dataclasses.replace(chunk, written=table, table=table).where(~np.isin(ratings, drop_ratings))


def _release(url: Location) -> tuple[File, list[File]]:
    """Find the ratings file, and the candidates for the movie and user files beside it."""
    location, name = StoragePath(url), os.fspath(url)
    if name in _NAMES and not location.exists():
        from monolith_torch.data.datasets.download import cached_zip

        location = StoragePath(cached_zip(f"{os.environ.get('MONOLITH_MOVIELENS_URL', _HOME)}/{name}.zip"))
    if location.is_folder():
        folders = [location / each for each, is_folder in location.entries().items() if is_folder]
        files = [File.at(folder / each) for folder in (location, *folders) for each in folder.entries()]
        return _only_ratings(files, name), files
    if location.path.lower().endswith(".zip") and location.is_file():
        files = File(location, name).members()
        return _only_ratings(files, name), files
    files = list_files(url)
    ratings = files[0] if len(files) == 1 else _only_ratings(files, name)
    return ratings, [File.at(ratings.location.parent / each) for each in (*_MOVIE_FILES, *_USER_FILES)]


def _only_ratings(files: list[File], name: str) -> File:
    found = [file for file in files if posixpath.basename(file.path).removesuffix(".gz") in _RATING_FILES]
    if not found:
        raise InputError(f"{name} holds none of {', '.join(_RATING_FILES)}")
    if len(found) > 1:
        raise InputError(f"{name} holds both {found[0].name} and {found[1].name}: name the one to read")
    return found[0]


def _side_features(ratings: File, files: list[File], names: bool | Sequence[str]) -> list[Lookup]:
    if not names:
        return []
    found = {lookup.name: lookup for lookup in _lookups(ratings, files)}
    if names is True:
        return [lookup for name, lookup in found.items() if name != "zip"]
    if not isinstance(names, list | tuple) or not all(name in list(found) for name in names):
        raise InputError(
            f"side_features is true, or for this release a list of any of {list(found)}, not {names!r}"
        )
    return [found[name] for name in names]


def _lookups(ratings: File, files: list[File]) -> Iterator[Lookup]:
    movies = _beside(ratings, files, _MOVIE_FILES, ColumnSelection(["movie_id"]))
    if movies is None:
        raise InputError(f"side_features needs one of {', '.join(_MOVIE_FILES)} beside {ratings.name}")
    name, table = movies
    if _GENRE_FLAGS[0] in table.column_names:
        flags = np.stack([table[flag].to_numpy() == "1" for flag in _GENRE_FLAGS], axis=1)
        genres = Ragged(np.nonzero(flags)[1].copy(), offsets_of(flags.sum(axis=1)))
        table = table.append_column("genres", genres.to_arrow())
    with naming(name, range(len(table))):
        yield Lookup("genres", key="movie_id", value=Bag("genres")).filled(table)
    if users := _beside(ratings, files, _USER_FILES, ColumnSelection(["user_id"])):
        name, table = users
        with naming(name, range(len(table))):
            for column in _USER_COLUMNS:
                yield Lookup(column, key="user_id", value=Id(column)).filled(table)


def _beside(
    ratings: File, files: list[File], dialects: dict[str, Dialect], wanted: ColumnSelection
) -> tuple[str, pa.Table] | None:
    by_path = {file.path: file for file in files}
    for name, dialect in dialects.items():
        file = by_path.get(posixpath.join(posixpath.dirname(ratings.path), name))
        chunks = read_chunks(file, wanted, dialect) if file and file.location.exists() else ()
        if tables := [chunk.table for chunk in chunks]:
            return posixpath.join(posixpath.dirname(ratings.name), name), concatenate(tables)
    return None
