"""The store whose rows are on shard servers."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from monolith_torch.ps.calls import Caller
from monolith_torch.table.archive import RowFile, StoredFile
from monolith_torch.table.change import Change, Shard, ShardState, shard_of
from monolith_torch.table.config import TableConfig
from monolith_torch.table.local_store import copy_recipe
from monolith_torch.table.memory import buffers
from monolith_torch.table.memory.blobs import Blobs
from monolith_torch.table.store import Pulled, Push, TableIds


class ShardedStore:
    """A `Store` whose calls go to all shards at once, and have been applied when they return.

    If this is the shards' `only_client`, a push need only be applied before the next call. It then runs in
    the background, and the next call raises its error.

    Even a shard that owns none of a push's ids receives it, so that all shards count the same steps.
    """

    def __init__(
        self, caller: Caller, configs: Mapping[str, TableConfig] | None = None, *, only_client: bool = False
    ) -> None:
        self._servers, self._count, self._is_only_client = caller, caller.servers, only_client
        self._configs = dict(configs or {})
        self._pushing: list[Future[None]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return copy_recipe(self)

    @property
    def configs(self) -> Mapping[str, TableConfig]:
        return self._configs

    def create(self, configs: Mapping[str, TableConfig]) -> None:
        self._caller.call_all("create", configs)
        self._configs |= configs

    def pull(self, batches: Sequence[TableIds], training: bool) -> Sequence[Pulled]:
        if self._count == 1:
            return self._caller.call(0, "pull", batches, training)
        places = [self._places(batch.ids) for batch in batches]
        requests = [
            ([_batch_part(batch, own[shard]) for batch, own in zip(batches, places, strict=True)], training)
            for shard in range(self._count)
        ]
        replies = self._caller.call_each("pull", requests)
        return [_merged(parts, own) for own, *parts in zip(places, *replies, strict=True)]

    def push(self, pushes: Sequence[Push]) -> None:
        requests = [(pushes,)]
        if self._count > 1:
            places = [self._places(push.batch.ids) for push in pushes]
            requests = [
                ([_push_part(push, own[shard]) for push, own in zip(pushes, places, strict=True)],)
                for shard in range(self._count)
            ]
        if self._is_only_client:
            self._pushing = self._caller.begin_each("push", requests)
        else:
            self._caller.call_each("push", requests)

    def assign(
        self,
        table: str,
        ids: np.ndarray,
        weights: np.ndarray,
        clock: int | np.ndarray,
        blobs: Blobs | None = None,
    ) -> None:
        clocks = np.broadcast_to(clock, ids.shape)
        self._caller.call_each(
            "assign",
            [
                (table, ids[own], weights[own], clocks[own], blobs and blobs.take(own))
                for own in self._places(ids)
            ],
        )

    def blobs(self, table: str, ids: np.ndarray) -> Blobs | None:
        places = self._places(ids)
        parts = self._caller.call_each("blobs", [(table, ids[own]) for own in places])
        joined = Blobs.joined(parts, list(map(len, places)))
        return joined and joined.take(np.concatenate(places).argsort())

    def remove(self, table: str, ids: np.ndarray) -> int:
        return sum(self._caller.call_each("remove", [(table, ids[own]) for own in self._places(ids)]))

    def expire(self, tables: Sequence[str], clock: int) -> int:
        return sum(self._caller.call_all("expire", tables, clock))

    def ids(self, table: str) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int64), *self._chunks("ids", table)])

    def stats(self, tables: Sequence[str]) -> dict[str, dict[str, float]]:
        shards = self._caller.call_all("stats", tables)
        totals = {
            table: {key: sum(shard[table][key] for shard in shards) for key in shards[0][table]}
            for table in tables
        }
        return {table: total | {"load": total["load"] / self._count} for table, total in totals.items()}

    def export(self, table: str) -> Iterator[Change | ShardState]:
        return self._chunks("export", table)

    def load(self, records: Iterable[Change | ShardState]) -> None:
        shards = [Shard(index, self._count) for index in range(self._count)]
        states: dict[str, list[ShardState]] = {}
        for item in records:
            if isinstance(item, Change):
                self._caller.call_each("load", [([item.within(shard)],) for shard in shards])
            else:
                states.setdefault(item.table, []).append(item)
        # A table resumes once all its rows are in, from what all of its earlier shards knew.
        for of_table in states.values():
            self._caller.call_all("load", of_table)

    def stage(self, consumer: str, name: str, full: bool, precision: str | None) -> None:
        self._caller.call_all("stage", consumer, name, full, precision)

    def upload(self, consumer: str, folder: str) -> Sequence[RowFile]:
        # This runs on another thread, and must not consume a push's error, which training is to see.
        return [file for files in self._servers.call_all("upload", consumer, folder) for file in files]

    def forget(self, consumer: str) -> None:
        self._caller.call_all("forget", consumer)

    def restore(self, folder: str, files: Sequence[RowFile]) -> None:
        self._caller.call_all("restore", folder, files)

    def verify(self, folder: str, files: Sequence[StoredFile]) -> None:
        self._caller.call_each("verify", [(folder, files[n :: self._count]) for n in range(self._count)])

    @property
    def _caller(self) -> Caller:
        """The servers, once they have applied the last push."""
        pushing = self._pushing
        wait(pushing)
        replies, pushing[:] = list(pushing), []
        for reply in replies:
            reply.result()
        return self._servers

    def _places(self, ids: np.ndarray) -> list[np.ndarray]:
        """For each shard, where its ids are among these, in rising order."""
        shards = shard_of(ids, self._count)
        order = np.argsort(shards.astype(np.min_scalar_type(self._count)), kind="stable")  # a radix sort
        return np.split(order, np.bincount(shards, minlength=self._count).cumsum()[:-1])

    def _chunks(self, method: str, table: str) -> Iterator[Any]:
        for server in range(self._count):
            cursor = self._caller.call(server, method, table)
            while (chunk := self._caller.call(server, "next", cursor)) is not None:
                yield chunk


def _batch_part(batch: TableIds, places: np.ndarray) -> TableIds:
    return TableIds(batch.tables, places.searchsorted(batch.offsets), batch.ids[places])


def _push_part(push: Push, places: np.ndarray) -> Push:
    return Push(
        _batch_part(push.batch, places),
        push.counts[places],
        push.missed[places],
        None if push.first_values is None else push.first_values.take(places, axis=0),
        push.clock,
        [dataclasses.replace(each, gradients=each.gradients.take(places, axis=0)) for each in push.updates],
    )


def _merged(parts: Sequence[Pulled], places: Sequence[np.ndarray]) -> Pulled:
    size, dim = sum(map(len, places)), parts[0].rows.shape[1]
    rows, found = buffers.empty((size, dim), np.float32), np.empty(size, np.bool_)
    for part, own in zip(parts, places, strict=True):
        rows[own], found[own] = part.rows, part.found
    return Pulled(rows, found)
