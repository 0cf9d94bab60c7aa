"""One file of a user's data: its format, and opening it."""

import functools
import lzma
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any

import fsspec
import pyarrow as pa

from monolith_torch.errors import InputError, StorageError, TransientError, first_line
from monolith_torch.io import Reader, StoragePath, is_hidden

FORMATS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".dat"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".parquet", ".parq", ".pq"], "parquet"),
}
PARQUET_MAGIC = b"PAR1"
# What DuckDB allows a JSON record. A small compressed file may hold a line of gigabytes.
MOST_LINE_BYTES = 16 << 20
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"')
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
_UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


def split_suffix(path: str) -> tuple[str, str | None]:
    """The suffix that tells a file's format, and its compression.

    >>> split_suffix("logs/Day 1.CSV.gz")
    ('.csv', 'gzip')
    """
    stem, suffix = posixpath.splitext(path.lower())
    return (posixpath.splitext(stem)[1], _COMPRESSIONS[suffix]) if suffix in _COMPRESSIONS else (suffix, None)


@dataclass(frozen=True)
class File:
    """The file at `location`, or a `member` of the zip archive there. `name` is what messages call it."""

    location: StoragePath
    name: str
    member: str | None = None

    @classmethod
    def at(cls, location: StoragePath) -> "File":
        return cls(location, str(location))

    @property
    def path(self) -> str:
        return self.member or self.location.path

    @property
    def compression(self) -> str | None:
        return split_suffix(self.path)[1]

    @functools.cached_property
    def format(self) -> str:
        if known := FORMATS.get(split_suffix(self.path)[0]):
            return known
        head = self.head(64)
        return "parquet" if head.startswith(PARQUET_MAGIC) else "json" if _JSON_START.match(head) else "text"

    def head(self, size: int = 4096) -> bytes:
        with self.open() if self.compression or self.member else self.open_unbuffered() as stream:
            return stream.read(size)

    def too_long_a_line(self) -> InputError:
        return InputError(
            f"{self.name} has a line of more than {MOST_LINE_BYTES >> 20} MB, which is the limit"
        )

    def members(self) -> list["File"]:
        """The files in this zip archive."""
        with self._explained(), self.location.open() as stream, zipfile.ZipFile(stream) as archive:
            return [File(self.location, f"{self.name}/{name}", name) for name in _files_in(archive)]

    @contextmanager
    def open(self) -> Iterator[IO[Any]]:
        """For reading from start to end, unpacked."""
        with self._explained(), ExitStack() as stack:
            stream = stack.enter_context(self.location.open())
            if self.member or self.compression == "zip":
                archive = stack.enter_context(zipfile.ZipFile(stream))
                stream = stack.enter_context(archive.open(self.member or self._only(archive)))
            is_packed = self.compression not in (None, "zip")
            yield fsspec.compression.compr[self.compression](stream, mode="rb") if is_packed else stream

    @contextmanager
    def open_unbuffered(self) -> Iterator[Reader]:
        """For reading parts of the file as it is stored."""
        with self._explained(), self.location.open_unbuffered() as stream:
            yield stream

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """The faults of the content are the input's. Those of the file system keep their class."""
        try:
            yield
        except (StorageError, TransientError):
            raise
        except FileNotFoundError as error:
            raise InputError(f"{self.name} is missing") from error
        except _UNREADABLE as error:
            # zipfile takes any failure to read an archive's end for a bad archive.
            if isinstance(error.__context__, StorageError | TransientError):
                raise error.__context__ from None
            raise InputError(f"{self.name} cannot be read: {first_line(error)}") from error

    def _only(self, archive: zipfile.ZipFile) -> str:
        names = _files_in(archive)
        if len(names) != 1:
            raise InputError(
                f"{self.name} holds {len(names)} files, not one: unpack it and name the one to read"
            )
        return names[0]


def _files_in(archive: zipfile.ZipFile) -> list[str]:
    names = [name for name in archive.namelist() if not name.endswith("/")]
    return [name for name in names if not any(map(is_hidden, name.split("/")))]
