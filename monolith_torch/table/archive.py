"""Records of change in a file: an Arrow IPC stream, one batch a record, known by its checksum."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import IO

import pyarrow as pa

from monolith_torch.errors import CorruptFileError
from monolith_torch.io import StoragePath, temporary_file
from monolith_torch.table import codec
from monolith_torch.table.change import Change, Shard, ShardState
from monolith_torch.table.names import uncompiled

_COPY_BYTES = 4 << 20


@codec.record("StoredFile")
@dataclass(frozen=True)
class StoredFile:
    """A file as a manifest lists it. `name` is relative to the manifest's folder."""

    name: str
    size: int
    sha256: str

    def open(self, folder: str) -> IO[bytes]:
        """Open the file at its start, once all of it has been checked."""
        with self._present(folder):
            stream = (StoragePath(folder) / self.name).open()
            size, sha256 = _measure(stream)
        if (size, sha256) != (self.size, self.sha256):
            stream.close()
            fault = "fails its checksum" if size == self.size else f"has {size:,} of {self.size:,} bytes"
            raise CorruptFileError(f"{folder}/{self.name} is corrupt: it {fault}")
        return stream

    def read_bytes(self, folder: str) -> bytes:
        with self._present(folder), self.open(folder) as stream:
            return stream.read()

    @contextmanager
    def _present(self, folder: str) -> Iterator[None]:
        """A remote file can be removed while it is open."""
        try:
            yield
        except FileNotFoundError:
            raise CorruptFileError(f"{folder}/{self.name} is missing") from None


@codec.record("RowFile")
@dataclass(frozen=True)
class RowFile(StoredFile):
    """What one shard wrote."""

    shard: Shard

    def read(self, folder: str) -> Iterator[Change | ShardState]:
        with self._present(folder), self.open(folder) as stream:
            for item in map(codec.from_arrow, pa.ipc.open_stream(stream)):
                yield replace(item, table=uncompiled(item.table))


class StagedFile:
    """Records on the local disk, waiting to be uploaded. The file has no name, so a crash leaves nothing."""

    def __init__(self, name: str, shard: Shard) -> None:
        self.name, self.shard, self._stream = name, shard, temporary_file()
        self._writer = pa.ipc.new_stream(self._stream, codec.SCHEMA)

    def write(self, item: Change | ShardState) -> None:
        self._writer.write_batch(codec.to_arrow(item))

    def upload(self, folder: str) -> RowFile:
        self._writer.close()
        size, sha256 = _measure(self._stream)
        (StoragePath(folder) / self.name).upload(self._stream)
        return RowFile(self.name, size, sha256, self.shard)

    def close(self) -> None:
        with suppress(OSError):  # what it still holds for a full disk
            self._stream.close()


def write_file(folder: str, name: str, content: bytes) -> StoredFile:
    (StoragePath(folder) / name).write_bytes(content)
    return StoredFile(name, len(content), hashlib.sha256(content).hexdigest())


def verify_files(folder: str, files: Sequence[StoredFile]) -> None:
    """Raises `CorruptFileError` for the first that fails its checksum."""
    for file in files:
        file.open(folder).close()


def _measure(stream: IO[bytes]) -> tuple[int, str]:
    stream.seek(0)
    digest, size = hashlib.sha256(), 0
    while block := stream.read(_COPY_BYTES):
        digest.update(block)
        size += len(block)
    stream.seek(0)
    return size, digest.hexdigest()
