"""MovieLens ratings (GroupLens) in any of their layouts, as a task of telling the liked movies."""

import os
import posixpath
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from monolith_torch.data.blocks import naming
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.listing import list_files
from monolith_torch.data.formats.parsed import ColumnSelection, Dialect, ParsedChunk
from monolith_torch.data.formats.reading import read_chunks
from monolith_torch.data.formats.schemas import concatenate
from monolith_torch.data.loading import Loader
from monolith_torch.errors import InputError
from monolith_torch.features import Bag, Features, Id, Lookup
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.values import read_numbers
from monolith_torch.features.ragged import Ragged, offsets_of
from monolith_torch.io import Location, StoragePath

LIKED_FROM = 3.5

_HOME = "https://files.grouplens.org/datasets/movielens"
_NAMES = ("ml-100k", "ml-1m", "ml-10m", "ml-20m", "ml-25m", "ml-32m", "ml-latest-small", "ml-latest")
_RATING_FILES = ("ratings.csv", "ratings.dat", "u.data")
_RATING_COLUMNS = ("user_id", "movie_id", "rating", "timestamp")
_GENRE_FLAGS = [f"genre{number}" for number in range(19)]


def _old_dialect(delimiter: str, *names: str) -> Dialect:
    return Dialect(delimiter, encoding="latin-1", names=names, quote="")


_MOVIE_FILES = {
    "movies.csv": Dialect(),
    "movies.dat": _old_dialect("::", "movie_id", "title", "genres"),
    "u.item": _old_dialect("|", "movie_id", "title", "released", "on_video", "url", *_GENRE_FLAGS),
}
_USER_FILES = {
    "users.dat": _old_dialect("::", "user_id", "gender", "age", "occupation", "zip"),
    "u.user": _old_dialect("|", "user_id", "age", "gender", "occupation", "zip"),
}


def movielens(path: Location, *, side_features: bool = False) -> Dataset:
    """A zip, a folder, the ratings file itself, or a name such as "ml-1m" to download.

    A rating of 3.5 or more is `liked`. `side_features` adds the movie's genres and, where the release has
    them, the user's gender, age and occupation.
    """
    ratings, files = _release(path)
    ids = ["user_id", "movie_id", *(_side_features(ratings, files) if side_features else ())]
    loader = Loader(Features(ids=ids, labels=["liked"], timestamp="timestamp"))
    wanted = ColumnSelection(_RATING_COLUMNS, ids=_RATING_COLUMNS[:2], no_fractions=_RATING_COLUMNS[:2])
    loader.add_chunks(map(_labelled, read_chunks(ratings, wanted, ratings_dialect(ratings) or Dialect())))
    return loader.dataset(os.fspath(path), "movielens")


def ratings_dialect(file: File) -> Dialect | None:
    """The dialect of a file that starts with a rating, as u.data and ratings.dat do; otherwise None."""
    found = re.match(rb"(?:\xef\xbb\xbf)?\s*\d+(::|[\t,;])\d+\1[\d.]+\1\d", file.head().replace(b'"', b""))
    return Dialect(found[1].decode(), names=_RATING_COLUMNS) if found and file.format == "text" else None


def _labelled(chunk: ParsedChunk) -> ParsedChunk:
    columns = RawColumns(chunk.select(_RATING_COLUMNS))
    with naming(chunk.origin, chunk.row_numbers):
        ratings = read_numbers(columns, "rating")
        bad = ~((ratings >= 0) & (ratings <= 5))
        columns.reject("rating", bad, "a rating is from 0 to 5, not {}", columns.column("rating"))
        columns.raise_first()
    table = columns.raw.append_column("liked", pa.array((ratings >= LIKED_FROM).astype(np.int8)))
    return ParsedChunk(chunk.origin, chunk.row_numbers, table, table)


def _release(url: Location) -> tuple[File, list[File]]:
    """The ratings, and the files that may lie beside them."""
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


def _side_features(ratings: File, files: list[File]) -> Iterator[Lookup]:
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
            for column in ("gender", "age", "occupation"):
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
