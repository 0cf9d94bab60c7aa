"""A replica's rows. It applies what the trainer sends, and never admits, expires or evicts by itself."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from monolith_torch.checkpoint.snapshots import Snapshot
from monolith_torch.errors import InputError
from monolith_torch.table.change import STATE_DROPPED, Change, Shard, ShardState
from monolith_torch.table.config import TableConfig
from monolith_torch.table.local_store import LocalStore
from monolith_torch.table.memory.precision import precision_of
from monolith_torch.table.memory.region import Region
from monolith_torch.table.table import Table

_MOST_MOVED = 100  # tables on disk, each of which keeps two files open


class ReplicaStore(LocalStore):
    """A store that creates each table from its first rows, so it can be filled without a model."""

    _is_configured = False
    _on_disk: Sequence[Region] = ()

    @classmethod
    def of(
        cls, whole: Snapshot, shard: Shard, make_room: Callable[[], None] = lambda: None
    ) -> "ReplicaStore":
        """Load one shard's rows from a snapshot or a base. `make_room` is called before each piece."""

        def pieces() -> Iterator[Change | ShardState]:
            for item in _read(whole, shard):
                make_room()
                yield item

        store = cls()
        store.load(pieces())
        return store

    @property
    def nbytes(self) -> int:
        return sum(table.held_bytes() for table in self.tables.values())

    def move_rows(self, to_disk: bool) -> None:
        """Move the rows to disk, or back to memory. Lookups may run meanwhile, but changes may not."""
        for table in sorted(self.tables.values(), key=lambda table: -table.held_bytes())[:_MOST_MOVED]:
            for region, size in zip(table.index.regions, table.index.sizes, strict=True):
                if region.is_on_disk != to_disk:
                    memory = region.copy(size, to_disk)
                    with self._lock:
                        region.move_to(memory, to_disk)
                        table.index.place()
                    self._on_disk = [each for each in (*self._on_disk, region) if each.is_on_disk]

    def unmap_pages(self) -> None:
        for region in self._on_disk:
            region.unmap_pages()

    @property
    def dims(self) -> dict[str, int]:
        return {name: table.config.dim for name, table in self.tables.items()}

    def create(self, configs: Mapping[str, TableConfig]) -> None:
        """Check that a model has exactly the loaded tables, and give them its settings."""
        if self._is_configured:
            super().create(configs)
            return
        check_tables(self.dims, configs)
        for name, config in configs.items():
            self.tables[name].configure(config)
            self.tables[name].set_rules([STATE_DROPPED] * len(config.segments))
        self._is_configured = bool(configs)

    def load(self, records: Iterable[Change | ShardState]) -> None:
        super().load(map(self._lightened, records))

    def _lightened(self, item: Change | ShardState) -> Change | ShardState:
        if isinstance(item, ShardState):
            return dataclasses.replace(item, counts=None, sketch=np.empty(0, np.int64))
        if item.table not in self.tables:
            sent = precision_of(item.weights)
            config = TableConfig(item.table, sent.dim(item.weights.shape[1]))
            self.tables[item.table] = Table(config, self.shard, served=sent)
        return dataclasses.replace(item, state=None, rules=None, history=None)


def check_tables(dims: Mapping[str, int], configs: Mapping[str, TableConfig]) -> None:
    if (wanted := {name: config.dim for name, config in configs.items()}) != dims:
        raise InputError(f"the saved model has tables of the widths {dict(dims)}, and this one has {wanted}")


def read_changes(stored: Snapshot, shard: Shard) -> Iterator[Change]:
    """What a snapshot, a base or a delta holds for one shard."""
    return (item for item in _read(stored, shard) if isinstance(item, Change))


def _read(stored: Snapshot, shard: Shard) -> Iterator[Change | ShardState]:
    for file in stored.rows:
        if file.shard.overlaps(shard):
            for item in file.read(stored.folder):
                yield item.within(shard) if isinstance(item, Change) else item
