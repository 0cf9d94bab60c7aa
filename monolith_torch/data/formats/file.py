"""One file of a user's data: its format, and opening it."""

import functools
import lzma
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any
from urllib.parse import unquote

import fsspec
import pyarrow as pa

from monolith_torch.errors import InputError, StorageError, TransientError, first_line
from monolith_torch.features.columns.raw import match_columns
from monolith_torch.features.columns.values import LABEL_DELAY, NEGATIVE_RATE
from monolith_torch.io import Reader, StoragePath, is_hidden

FORMATS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".dat"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".parquet", ".parq", ".pq"], "parquet"),
}
PARQUET_MAGIC = b"PAR1"
# Room for a bag of a million ids. A small compressed file may hold a line of gigabytes.
MOST_LINE_BYTES = 16 << 20
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"')
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
_UNREADABLE = (
    OSError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    tarfile.TarError,
    pa.ArrowException,
)
_TAR = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz)$", re.I)
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def split_suffix(path: str) -> tuple[str, str | None]:
    """The suffix that tells a file's format, and its compression.

    >>> split_suffix("logs/Day 1.CSV.gz")
    ('.csv', 'gzip')
    """
    stem, suffix = posixpath.splitext(path.lower())
    return (posixpath.splitext(stem)[1], _COMPRESSIONS[suffix]) if suffix in _COMPRESSIONS else (suffix, None)


@dataclass(frozen=True)
class File:
    """The file at `location`, or a `member` of the archive there. `name` is what messages call it."""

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

    @property
    def is_archive(self) -> bool:
        return not self.member and (self.compression == "zip" or bool(_TAR.search(self.path)))

    @property
    def is_packed(self) -> bool:
        """Whether it is compressed or archived, and so can only be read sequentially."""
        return bool(self.compression or self.member or self.is_archive)

    @functools.cached_property
    def partitions(self) -> dict[str, str | None]:
        """The columns that Hive, Spark and pandas write into the names of folders, as in day=2024-01-31."""
        pairs = (part.partition("=") for part in self.location.path.split("/")[:-1])
        found = {unquote(key): unquote(value) for key, is_pair, value in pairs if key and is_pair}
        # A folder of experiments may well be called negative_rate=0.1, and nobody asks for that column.
        return {
            k: None if v == _NO_PARTITION else v
            for k, v in found.items()
            if k not in (NEGATIVE_RATE, LABEL_DELAY)
        }

    def with_partitions(self, table: pa.Table, columns: Sequence[str]) -> pa.Table:
        """Adds those of `columns` that are partitions, unless the file has them too."""
        for name, key in match_columns(self.partitions, columns).items() if self.partitions else ():
            if not match_columns(table.column_names, [name]):
                table = table.append_column(
                    name, pa.repeat(pa.scalar(self.partitions[key], pa.string()), len(table))
                )
        return table

    @functools.cached_property
    def format(self) -> str:
        if known := FORMATS.get(split_suffix(self.path)[0]):
            return known
        head = self.head(64)
        return "parquet" if head.startswith(PARQUET_MAGIC) else "json" if _JSON_START.match(head) else "text"

    def head(self, size: int = 4096) -> bytes:
        with self.open() if self.is_packed else self.open_unbuffered() as stream:
            return stream.read(size)

    def too_long_a_line(self, line: int | None = None) -> InputError:
        where = f" (line {line:,})" if line else ""
        return InputError(
            f"{self.name} has a line of more than {MOST_LINE_BYTES >> 20} MB{where}, which is the limit"
        )

    def members(self) -> list["File"]:
        """The files in this archive."""
        with self._explained(), self.location.open() as stream:
            if _TAR.search(self.path):
                with tarfile.open(fileobj=stream) as archive:
                    names = [each.name for each in archive if each.isfile()]
            else:
                with zipfile.ZipFile(stream) as zipped:
                    names = [name for name in zipped.namelist() if not name.endswith("/")]
        shown = [name for name in names if not any(map(is_hidden, name.removeprefix("./").split("/")))]
        return [File(self.location, f"{self.name}/{name}", name) for name in shown]

    @contextmanager
    def open(self) -> Iterator[IO[Any]]:
        """For reading from start to end, unpacked."""
        if self.is_archive:
            with self._only_member.open() as inner:
                yield inner
            return
        with self._explained(), ExitStack() as stack:
            stream: Any = stack.enter_context(self.location.open())
            if self.member and _TAR.search(self.location.path):
                archive = stack.enter_context(tarfile.open(fileobj=stream))
                # By its name, it would be found only after the whole archive has been unpacked.
                stream = archive.extractfile(next(each for each in archive if each.name == self.member))
            elif self.member:
                stream = stack.enter_context(stack.enter_context(zipfile.ZipFile(stream)).open(self.member))
            is_compressed = self.compression not in (None, "zip")
            yield fsspec.compression.compr[self.compression](stream, mode="rb") if is_compressed else stream

    @contextmanager
    def open_unbuffered(self) -> Iterator[Reader]:
        """For reading parts of the file as it is stored."""
        with self._explained(), self.location.open_unbuffered() as stream:
            yield stream

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn errors in the content into `InputError`. Errors of the file system keep their class."""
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

    @functools.cached_property
    def _only_member(self) -> "File":
        if len(names := self.members()) != 1:
            raise InputError(
                f"{self.name} holds {len(names)} files, not one: unpack it and name the one to read"
            )
        return names[0]
