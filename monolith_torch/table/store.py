"""The one interface between modules and rows, whether those are in this process or on shard servers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from monolith_torch.table.archive import RowFile, StoredFile
from monolith_torch.table.change import Change, ShardState
from monolith_torch.table.codec import record
from monolith_torch.table.config import TableConfig
from monolith_torch.table.memory.blobs import Blobs


@record("TableIds")
@dataclass(frozen=True)
class TableIds:
    """Ids of several tables with rows of one shape. Table `t` has `ids[offsets[t] : offsets[t + 1]]`."""

    tables: tuple[str, ...]
    offsets: np.ndarray
    ids: np.ndarray

    @classmethod
    def of(cls, table: str, ids: np.ndarray) -> "TableIds":
        """Returns the ids of a single table."""
        return cls((table,), np.array([0, len(ids)]), ids)

    def table_numbers(self) -> np.ndarray:
        """For each id, its table's place in `tables`."""
        return np.repeat(np.arange(len(self.tables)), np.diff(self.offsets))


@record("Pulled")
@dataclass(frozen=True)
class Pulled:
    """A row for each id, and whether the table has it."""

    rows: np.ndarray
    found: np.ndarray


@record("Update")
@dataclass(frozen=True)
class Update:
    """The gradients of one segment, and the rule of `kernels/updates.py` by which to apply them."""

    segment: int
    gradients: np.ndarray
    rule: int
    settings: Mapping[str, float]


@record("Push")
@dataclass(frozen=True)
class Push:
    """What a step sends to the store about some distinct ids.

    Only an id that the pull `missed`, and whose count is not zero, can be admitted. It then starts from its
    row of `first_values` or, without those, from the table's initializer. A row whose count is zero is
    trained, but does not count as used for expiry or eviction.
    """

    batch: TableIds
    counts: np.ndarray
    missed: np.ndarray
    first_values: np.ndarray | None
    clock: int
    updates: Sequence[Update]


class Store(Protocol):
    """Named tables. Pull reads and push writes; the rest is housekeeping. Clocks are unix milliseconds."""

    @property
    def configs(self) -> Mapping[str, TableConfig]: ...

    def create(self, configs: Mapping[str, TableConfig]) -> None:
        """Make these tables. One that exists already keeps its rows, and may differ only in seed and mode."""

    def pull(self, batches: Sequence[TableIds], training: bool) -> Sequence[Pulled]:
        """Read rows. A missing one is zeros or, in training and with no admission filter, its first value."""

    def push(self, pushes: Sequence[Push]) -> None:
        """Count, admit, insert, update and evict."""

    def assign(
        self,
        table: str,
        ids: np.ndarray,
        weights: np.ndarray,
        clock: int | np.ndarray,
        blobs: Blobs | None = None,
    ) -> None:
        """Set rows. They were last seen at `clock`, which may have a time for each."""

    def blobs(self, table: str, ids: np.ndarray) -> Blobs | None:
        """The bytes that were assigned with each id's row, or None if the table has never had any."""

    def remove(self, table: str, ids: np.ndarray) -> int: ...

    def expire(self, tables: Sequence[str], clock: int) -> int: ...

    def ids(self, table: str) -> np.ndarray: ...

    def stats(self, tables: Sequence[str]) -> dict[str, dict[str, float]]: ...

    def export(self, table: str) -> Iterator[Change | ShardState]:
        """The whole of a table, in chunks."""

    def load(self, records: Iterable[Change | ShardState]) -> None:
        """Loads what `export` returned, from any number of shards."""

    def stage(self, consumer: str, name: str, full: bool, precision: str | None) -> None:
        """Makes each shard capture the rows that have changed since `consumer` last asked. This is quick.

        With a `precision`, only weights are written, in at most that precision.
        """

    def upload(self, consumer: str, folder: str) -> Sequence[RowFile]:
        """Have each shard write what it staged, and copy that into `folder`. Training may go on meanwhile."""

    def forget(self, consumer: str) -> None:
        """Stop tracking changes for `consumer`."""

    def restore(self, folder: str, files: Sequence[RowFile]) -> None:
        """Have each shard take its own rows from these files, in order."""

    def verify(self, folder: str, files: Sequence[StoredFile]) -> None:
        """Have the shards check these files between them, which may be too much for one host to read."""
