"""Records of change in a file: an Arrow IPC stream, one batch a record, known by its checksum."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from monolith_torch.errors import CorruptFileError
from monolith_torch.files import locate
from monolith_torch.table import codec
from monolith_torch.table.change import Change, Progress, Shard

_COPY_BYTES = 4 << 20


@codec.record
@dataclass(frozen=True)
class StoredFile:
    """A file as a manifest lists it. `name` is relative to the manifest's folder."""

    name: str
    size: int
    sha256: str

    def open(self, folder: str) -> IO[bytes]:
        """Open the file at its start, once all of it has been checked."""
        filesystem, path = locate(folder)
        try:
            stream = filesystem.open(f"{path}/{self.name}", "rb")
        except FileNotFoundError:
            raise CorruptFileError(f"{folder}/{self.name} is missing") from None
        size, sha256 = _measure(stream)
        if (size, sha256) != (self.size, self.sha256):
            stream.close()
            fault = "fails its checksum" if size == self.size else f"has {size:,} of {self.size:,} bytes"
            raise CorruptFileError(f"{folder}/{self.name} is corrupt: it {fault}")
        return stream


@codec.record
@dataclass(frozen=True)
class RowFile(StoredFile):
    """What one shard wrote."""

    shard: Shard

    def read(self, folder: str) -> Iterator[Change | Progress]:
        with self.open(folder) as stream:
            yield from map(codec.from_arrow, pa.ipc.open_stream(stream))


class StagedFile:
    """Records on the local disk, waiting to be uploaded. The file has no name, so a crash leaves nothing."""

    def __init__(self, name: str, shard: Shard, records: Iterable[Change | Progress]) -> None:
        self._stream = tempfile.TemporaryFile()  # noqa: SIM115 - open until it is uploaded
        with pa.ipc.new_stream(self._stream, codec.SCHEMA) as writer:
            for item in records:
                writer.write_batch(codec.to_arrow(item))
        self.name, self.shard = name, shard

    def upload(self, folder: str) -> RowFile:
        with self._stream:
            size, sha256 = _measure(self._stream)
            with create(folder, self.name) as target:
                shutil.copyfileobj(self._stream, target, _COPY_BYTES)
        return RowFile(self.name, size, sha256, self.shard)


def write_file(folder: str, name: str, content: bytes) -> StoredFile:
    with create(folder, name) as target:
        target.write(content)
    return StoredFile(name, len(content), hashlib.sha256(content).hexdigest())


@contextmanager
def create(folder: str, name: str) -> Iterator[IO[bytes]]:
    """Write a new file. A local one is on the disk afterwards, so that a manifest may name it."""
    filesystem, path = locate(folder)
    filesystem.makedirs(path, exist_ok=True)
    with filesystem.open(f"{path}/{name}", "wb") as target:
        yield target
        if isinstance(filesystem, LocalFileSystem):
            target.flush()
            os.fsync(target.fileno())


def _measure(stream: IO[bytes]) -> tuple[int, str]:
    stream.seek(0)
    digest, size = hashlib.sha256(), 0
    while block := stream.read(_COPY_BYTES):
        digest.update(block)
        size += len(block)
    stream.seek(0)
    return size, digest.hexdigest()
