"""The store whose rows are in this process. A shard server is one of these behind a transport."""

import dataclasses
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from monolith_torch.errors import InputError
from monolith_torch.table.archive import RowFile, StoredFile, verify_files
from monolith_torch.table.change import Change, Shard, ShardState
from monolith_torch.table.config import TableConfig
from monolith_torch.table.memory.blobs import Blobs
from monolith_torch.table.saving.staging import StagedRows
from monolith_torch.table.store import Pulled, Push, Store, TableIds
from monolith_torch.table.table import Table
from monolith_torch.table.table_group import TableGroup

_WHOLE = Shard()


class LocalStore:
    """See `Store`. Calls from several threads take turns."""

    def __init__(self, configs: Mapping[str, TableConfig] | None = None, shard: Shard = _WHOLE) -> None:
        self.shard = shard
        self.tables: dict[str, Table] = {}
        self._groups: dict[tuple[str, ...], TableGroup] = {}
        self._staged: dict[str, StagedRows] = {}
        self._lock = threading.RLock()
        self.create(configs or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return copy_recipe(self)

    def __setstate__(self, records: Iterable[Change | ShardState]) -> None:
        self.load(records)

    @property
    def configs(self) -> Mapping[str, TableConfig]:
        return {name: table.config for name, table in self.tables.items()}

    def create(self, configs: Mapping[str, TableConfig]) -> None:
        with self._lock:
            for name, config in configs.items():
                if name not in self.tables:
                    self.tables[name] = Table(config, self.shard)
                elif (
                    dataclasses.replace(self.tables[name].config, seed=config.seed, mode=config.mode)
                    == config
                ):
                    self.tables[name].reseed(config.seed)
                else:
                    raise InputError(f"table {name!r} exists already, with other settings")

    def hand_over(self, name: str) -> Table:
        """Returns a table for another store to hold. That has another lock, so staged rows are copied now."""
        with self._lock:
            (table := self._table(name)).finish_captures()
            return table

    def pull(self, batches: Sequence[TableIds], training: bool) -> Sequence[Pulled]:
        with self._lock:
            return [self._group(batch).pull(batch, training) for batch in batches]

    def push(self, pushes: Sequence[Push]) -> None:
        with self._lock:
            for push in pushes:
                self._group(push.batch).push(push)

    def assign(
        self,
        table: str,
        ids: np.ndarray,
        weights: np.ndarray,
        clock: int | np.ndarray,
        blobs: Blobs | None = None,
    ) -> None:
        with self._lock:
            self._table(table).assign(ids, weights, clock, blobs)

    def blobs(self, table: str, ids: np.ndarray) -> Blobs | None:
        with self._lock:
            return self._table(table).blobs(ids)

    def remove(self, table: str, ids: np.ndarray) -> int:
        with self._lock:
            return self._table(table).remove(ids)

    def expire(self, tables: Sequence[str], clock: int) -> int:
        with self._lock:
            return sum(self._table(name).expire(clock) for name in tables)

    def ids(self, table: str) -> np.ndarray:
        with self._lock:
            return self._table(table).ids()

    def stats(self, tables: Sequence[str]) -> dict[str, dict[str, float]]:
        with self._lock:
            return {name: self._table(name).stats() for name in tables}

    def export(self, table: str) -> Iterator[Change | ShardState]:
        with self._lock:
            source = self._table(table)
            changes = source.export(table)
            return iter([*changes, source.shard_state(table, source.counts.entries(), True)])

    def load(self, records: Iterable[Change | ShardState]) -> None:
        states: dict[str, list[ShardState]] = {}
        for item in records:
            if isinstance(item, Change):
                with self._lock:
                    self._table(item.table).apply(item.within(self.shard))
            else:
                earlier = states.get(item.table, [])
                kept = [each for each in earlier if each.shard != item.shard or not item.has_all_counts]
                states[item.table] = [*kept, item]
        with self._lock:
            for name, of_table in states.items():
                self._table(name).resume(of_table)

    def stage(self, consumer: str, name: str, full: bool, precision: str | None) -> None:
        file_name = f"{name}.rows-{self.shard.index}-of-{self.shard.count}.arrow"
        with self._lock:
            self._drop_staged(consumer)
            self._staged[consumer] = StagedRows(
                file_name, self.shard, self.tables, self._lock, consumer, full, precision
            )

    def upload(self, consumer: str, folder: str) -> Sequence[RowFile]:
        return [self._staged.pop(consumer).upload(folder)]

    def forget(self, consumer: str) -> None:
        with self._lock:
            self._drop_staged(consumer)
            for table in self.tables.values():
                table.journal.forget(consumer)
                table.counts.forget(consumer)

    def restore(self, folder: str, files: Sequence[RowFile]) -> None:
        self.load(item for file in files if file.shard.overlaps(self.shard) for item in file.read(folder))

    def verify(self, folder: str, files: Sequence[StoredFile]) -> None:
        verify_files(folder, files)

    def _drop_staged(self, consumer: str) -> None:
        if staged := self._staged.pop(consumer, None):
            staged.cancel()

    def _table(self, name: str) -> Table:
        if name not in self.tables:
            raise InputError(f"there is no table {name!r}; the tables are {', '.join(self.tables)}")
        return self.tables[name]

    def _group(self, batch: TableIds) -> TableGroup:
        if batch.tables not in self._groups:
            self._groups[batch.tables] = TableGroup([self._table(name) for name in batch.tables])
        return self._groups[batch.tables]


def copy_recipe(store: Store) -> tuple[Any, ...]:
    """What pickle and `deepcopy` need to make an independent copy of any store, in their own process."""
    configs = dict(store.configs)
    return LocalStore, (configs,), [item for name in configs for item in store.export(name)]
