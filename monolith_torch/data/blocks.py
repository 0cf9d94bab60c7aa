"""What a data set is made of: blocks of known length that can be read in any order."""

import functools
import hashlib
import os
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from monolith_torch.errors import InputError
from monolith_torch.features import BadValueError
from monolith_torch.features.columns.tabulation import select
from monolith_torch.features.ragged import offsets_of

BLOCK_ROWS = 65_536
FEW_ROWS = 256

RowNumbers = range | np.ndarray


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@contextmanager
def naming(origin: str, row_numbers: RowNumbers, lines: RowNumbers | None = None) -> Iterator[None]:
    """Add the file's name to an `InputError`, and the row's number in that file to a `BadValueError`."""
    try:
        yield
    except BadValueError as error:
        where = f"{origin}, row {row_numbers[error.row] + 1}, column {error.column!r}"
        line = "" if lines is None else f" (line {lines[error.row]:,})"
        raise InputError(f"{where}: {error.reason}{line}{error.remedy}") from None
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def with_columns(table: pa.Table, columns: Sequence[str]) -> pa.Table:
    """The table, with nulls for those of `columns` that it lacks."""
    for name in [name for name in columns if name not in table.column_names]:
        table = table.append_column(name, pa.nulls(len(table)))
    return table


@dataclass(frozen=True, eq=False)
class Block(ABC):
    """Consecutive rows of the file or frame named `origin`. `row_numbers` are their indices in it."""

    origin: str
    row_numbers: RowNumbers

    # Whether a process on another machine could read the block from this description alone.
    portable: ClassVar[bool] = True

    def __len__(self) -> int:
        return len(self.row_numbers)

    @abstractmethod
    def read(self, columns: Sequence[str]) -> pa.Table:
        """Read those of `columns` that the block has."""


@dataclass(frozen=True, eq=False)
class TableBlock(Block):
    table: pa.Table

    portable = False

    def read(self, columns: Sequence[str]) -> pa.Table:
        return select(self.table, columns)

    def __reduce__(self) -> Any:
        # A slice would be pickled with the whole of its parent.
        return TableBlock, (self.origin, self.row_numbers, self.table.take(np.arange(len(self))))


class Spool:
    """Compressed tables in a temporary file that has no name, so that not even a kill leaves it behind."""

    def __init__(self, folder: Path | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, table: pa.Table, origin: str = "", row_numbers: RowNumbers | None = None) -> "SpooledBlock":
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write_table(table.combine_chunks())
        with self._lock:
            start = self._file.tell()
            size = self._file.write(sink.getvalue())
            self._file.flush()
        return SpooledBlock(
            origin, range(len(table)) if row_numbers is None else row_numbers, self, start, size
        )

    def extend(self, tables: Iterable[pa.Table], origin: str) -> list["SpooledBlock"]:
        """Add the rows of `tables`, numbered from 0, in blocks of at most `BLOCK_ROWS`."""
        blocks, rows = [], 0
        for table in tables:
            for start in range(0, len(table), BLOCK_ROWS):
                part = table.slice(start, BLOCK_ROWS)
                blocks.append(self.add(part, origin, range(rows, rows + len(part))))
                rows += len(part)
        return blocks

    def table(self, start: int, size: int) -> pa.Table:
        packed = os.pread(self._file.fileno(), size, start)
        return pa.ipc.open_stream(packed, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


@dataclass(frozen=True, eq=False)
class SpooledBlock(Block):
    spool: Spool
    start: int
    size: int

    portable = False

    def table(self) -> pa.Table:
        return self.spool.table(self.start, self.size)

    def read(self, columns: Sequence[str]) -> pa.Table:
        return select(self.table(), columns)

    def __reduce__(self) -> Any:
        return TableBlock, (self.origin, self.row_numbers, self.table())


@dataclass(frozen=True)
class Window:
    """The rows from `start` to `stop` of one block. The first is row `row` of all the blocks."""

    block: Block
    start: int
    stop: int
    row: int

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def is_light(self) -> bool:
        """Whether it is small and needs no remote read, so that a thread would cost more than it saves."""
        return len(self.block) < FEW_ROWS and not self.block.portable

    @property
    def rows(self) -> range:
        return range(self.row, self.row + len(self))

    @property
    def row_numbers(self) -> RowNumbers:
        return self.block.row_numbers[self.start : self.stop]

    def naming(self) -> AbstractContextManager[None]:
        return naming(self.block.origin, self.row_numbers)


@dataclass(frozen=True)
class Lineage:
    """`source` has the rows as they were loaded, and `origins` says which of them each row is."""

    source: "Blocks"
    origins: "Blocks"


class Blocks:
    """A sequence of blocks. `fingerprint` is a hash of their contents and order.

    `lineage` is None until the rows are reordered or filtered. `heads` maps a number of leading rows to the
    fingerprint of those rows alone.
    """

    def __init__(self, blocks: Iterable[Block], fingerprint: str, lineage: Lineage | None = None) -> None:
        self.blocks = [block for block in blocks if len(block)]
        self.fingerprint, self.lineage = fingerprint, lineage
        self.heads: dict[int, str] = {}
        self.watchers: dict[Block, Callable[[Block, Sequence[str], pa.Table], None]] = {}  # see each read
        self._starts = offsets_of(np.array([len(block) for block in self.blocks], np.int64))
        # Neighbouring windows and slices share a block, and threads that work ahead may be at two.
        self._latest = functools.lru_cache(2)(lambda block, columns: (threading.Lock(), list[pa.Table]()))
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __reduce__(self) -> Any:
        return Blocks, (self.blocks, self.fingerprint, self.lineage)

    def windows(self, rows: range) -> Iterator[Window]:
        """Cut `rows` at the ends of blocks, and into at most `BLOCK_ROWS`."""
        row = rows.start
        while row < rows.stop:
            index = int(np.searchsorted(self._starts, row, side="right")) - 1
            block, start = self.blocks[index], row - int(self._starts[index])
            length = min(len(block) - start, rows.stop - row, BLOCK_ROWS)
            yield Window(block, start, start + length, row)
            row += length

    def read(self, window: Window, columns: Sequence[str]) -> pa.Table:
        with self._lock:
            lock, tables = self._latest(window.block, tuple(columns))
        with lock:
            if not tables:
                tables.append(window.block.read(columns))
                if watcher := self.watchers.get(window.block):
                    watcher(window.block, columns, tables[0])
        return tables[0].slice(window.start, len(window))
