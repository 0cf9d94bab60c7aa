"""A replica's rows, with no optimizer state. What is admitted, expired or evicted, the trainer decides."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from monolith_torch.checkpoint.snapshots import Snapshot
from monolith_torch.errors import InputError
from monolith_torch.table.change import STATE_DROPPED, Change, Shard, ShardState
from monolith_torch.table.config import TableConfig
from monolith_torch.table.local_store import LocalStore


class ReplicaStore(LocalStore):
    """Its tables come with their first rows, so it needs no model to be filled."""

    _is_configured = False

    @classmethod
    def of(cls, whole: Snapshot, shard: Shard) -> "ReplicaStore":
        """One shard's rows of a snapshot or a base."""
        store = cls()
        store.load(_read(whole, shard))
        return store

    @property
    def dims(self) -> dict[str, int]:
        return {name: table.config.dim for name, table in self.tables.items()}

    def create(self, configs: Mapping[str, TableConfig]) -> None:
        """A model's tables must be just these. They take its settings, and later perhaps other seeds."""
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
            super().create({item.table: TableConfig(item.table, item.weights.shape[1])})
        return dataclasses.replace(item, state=np.empty((len(item.ids), 0), np.float32), rules=None)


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
