"""The files that a path, a folder or a glob stands for, and opening them."""

import glob
import lzma
import os
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import fsspec
import pyarrow as pa

from monolith_torch.errors import InputError
from monolith_torch.files import Location, locate

FORMATS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".dat"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".parquet", ".parq", ".pq"], "parquet"),
}
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
_UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


def split_suffix(path: str) -> tuple[str, str | None]:
    """The suffix that tells a file's format, and its compression.

    >>> split_suffix("logs/Day 1.CSV.gz")
    ('.csv', 'gzip')
    """
    stem, suffix = posixpath.splitext(path.lower())
    return (posixpath.splitext(stem)[1], _COMPRESSIONS[suffix]) if suffix in _COMPRESSIONS else (suffix, None)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@dataclass(frozen=True)
class File:
    """`name` is what messages call it."""

    filesystem: fsspec.AbstractFileSystem
    path: str
    name: str

    @property
    def compression(self) -> str | None:
        return split_suffix(self.path)[1]

    @property
    def format(self) -> str:
        if known := FORMATS.get(split_suffix(self.path)[0]):
            return known
        return "parquet" if self.head().startswith(b"PAR1") else "text"

    def head(self) -> bytes:
        with self.open() as stream:
            return stream.read(4096)

    @contextmanager
    def open(self, decompress: bool = True) -> Iterator[IO[Any]]:
        try:
            with self.filesystem.open(self.path, "rb") as stream:
                if not decompress or self.compression is None:
                    yield stream
                elif self.compression == "zip":
                    with zipfile.ZipFile(stream) as archive, archive.open(self._only(archive)) as member:
                        yield member
                else:
                    yield fsspec.compression.compr[self.compression](stream, mode="rb")
        except _UNREADABLE as error:
            raise InputError(f"{self.name} cannot be read: {first_line(error)}") from error

    def _only(self, archive: zipfile.ZipFile) -> str:
        names = [name for name in archive.namelist() if not name.endswith("/") and not _is_hidden(name)]
        if len(names) != 1:
            raise InputError(
                f"{self.name} holds {len(names)} files, not one: unpack it and name the one to read"
            )
        return names[0]


def list_files(url: Location) -> list[File]:
    """In natural order: day_2 before day_10. Folders give their data files, at any depth."""
    filesystem, path = locate(url)
    url = os.fspath(url)
    try:
        if filesystem.isfile(path):
            return [File(filesystem, path, url)]
        is_pattern = glob.has_magic(path) and not filesystem.exists(path)
        paths = []
        for match in filesystem.glob(path) if is_pattern else [path]:
            if filesystem.isdir(match):
                paths += _data_files(filesystem, match)
            elif is_pattern and not _is_hidden(posixpath.basename(match)):
                paths.append(match)
        if not paths:
            problem = "the folder has no data files" if filesystem.exists(path) else "no such file or folder"
            raise InputError(f"{url}: {problem}")
    except OSError as error:
        raise InputError(f"{url} cannot be read: {first_line(error)}") from error
    return [File(filesystem, path, path) for path in sorted(set(paths), key=_natural)]


def _data_files(filesystem: fsspec.AbstractFileSystem, folder: str) -> list[str]:
    paths = [path for path in filesystem.find(folder) if not _is_hidden(posixpath.relpath(path, folder))]
    # Hadoop's part-00000 and Criteo's day_0 have no suffix; nor has a README.
    named = [path for path in paths if split_suffix(path)[0] in FORMATS]
    bare = [path for path in paths if re.search(r"\d(\.\w+)?$", path) and not split_suffix(path)[0]]
    return [path for path in named + bare if not posixpath.basename(path).lower().startswith("readme")]


def _is_hidden(relative: str) -> bool:
    """By Hadoop's convention, which marks manifests and unfinished files."""
    return any(part.startswith((".", "_")) for part in relative.split("/"))


def _natural(path: str) -> tuple[list[Any], str]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", path))], path
