"""A replica's rows: weights alone. What is admitted, expired or evicted, the trainer has decided."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

from monolith_torch.checkpoint.snapshots import Snapshot
from monolith_torch.errors import InputError
from monolith_torch.table.change import Change, Shard, ShardState
from monolith_torch.table.config import TableConfig
from monolith_torch.table.local_store import LocalStore


class ReplicaStore(LocalStore):
    """Its tables come with their first rows, so it needs no model to be filled."""

    @property
    def dims(self) -> dict[str, int]:
        return {name: table.config.dim for name, table in self.tables.items()}

    def create(self, configs: Mapping[str, TableConfig]) -> None:
        check_tables(self.dims, configs)

    def load(self, records: Iterable[Change | ShardState]) -> None:
        for change in records:
            if isinstance(change, Change):
                if change.table not in self.tables:
                    super().create({change.table: TableConfig(change.table, change.weights.shape[1])})
                super().load([dataclasses.replace(change, state=None, rules=None, history=None)])


def check_tables(dims: Mapping[str, int], configs: Mapping[str, TableConfig]) -> None:
    if (wanted := {name: config.dim for name, config in configs.items()}) != dims:
        raise InputError(f"the saved model has tables of the widths {dict(dims)}, and this one has {wanted}")


def read_changes(stored: Snapshot, shard: Shard) -> Iterator[Change]:
    """What a snapshot, a base or a delta holds for one shard."""
    for file in stored.rows:
        if file.shard.overlaps(shard):
            yield from (item.within(shard) for item in file.read(stored.folder) if isinstance(item, Change))
