"""The items that can be recommended. They are rows of the store, so they shard, expire and reach serving."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import nn

from monolith_torch.features import Features
from monolith_torch.features.columns.kept import restored
from monolith_torch.nn.retrieval.frequency import ENTRY_WIDTH, Frequencies
from monolith_torch.nn.retrieval.negatives import NegativePool
from monolith_torch.nn.retrieval.packing import from_blobs, lengths_in, to_blobs
from monolith_torch.nn.rows import Rows
from monolith_torch.table.config import EXACT, RETENTION, TableConfig
from monolith_torch.table.store import Push, TableIds

_TABLE = "table"  # a table with the default name is stored under its module's path
_ITEMS_FOR_AN_EXAMPLE = 4  # between two censuses


@dataclass(frozen=True)
class Sightings:
    """The rows of `examples` examples that have an item. With 0 examples, the rows only describe items."""

    examples: int
    ids: np.ndarray
    are_positive: np.ndarray
    times: np.ndarray
    columns: Mapping[str, pa.Array]

    @classmethod
    def joined(cls, parts: Sequence["Sightings"]) -> "Sightings":
        ids, are_positive, times = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("ids", "are_positive", "times")
        )
        columns = {
            name: pa.concat_arrays([part.columns[name] for part in parts]) for name in parts[0].columns
        }
        return cls(sum(part.examples for part in parts), ids, are_positive, times, columns)

    def take(self, rows: np.ndarray) -> "Sightings":
        columns = {name: values.take(rows) for name, values in self.columns.items()}
        return Sightings(self.examples, self.ids[rows], self.are_positive[rows], self.times[rows], columns)


class Census(NamedTuple):
    """The catalogue's totals at one moment, from which popularity is computed."""

    examples: int
    positives: int
    items: int

    @property
    def usual_gap(self) -> float:
        """The examples between two positives of an average item."""
        return max(self.items, 1) * (self.examples + 1) / (self.positives + 1)


class Catalogue(nn.Module):
    """Each item's frequencies, and the latest value of each column that the item's features read.

    It has the expiry and the cap of the `item` table. `examples` and `positives` count those of all workers.
    Popularity is computed as of the last `census`, so that an item's vector does not change between its
    events.
    """

    def __init__(self, features: Features, item: TableConfig) -> None:
        super().__init__()
        assert features.sides is not None
        side, name = features.item_side, features.sides.item
        self.columns, self.vector_columns = side.columns, side.vector_columns
        self.id_column = next(spec.column for spec in side.column_specs if spec.name == name)
        policies = {key: getattr(item, key) for key in RETENTION}
        config = TableConfig(_TABLE, ENTRY_WIDTH, [name], init="zeros", seed=0, group=EXACT, **policies)
        self.rows = Rows([config]).requires_grad_(False)
        self.pool, self.examples, self.positives, self.census = NegativePool(), 0, 0, Census(0, 0, 0)
        self.additions = 0

    def __len__(self) -> int:
        return int(self.rows.store.stats([self.key])[self.key]["rows"])

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Catalogue({len(self):,} items of {', '.join(self.columns)})"

    @property
    def key(self) -> str:
        return self.rows.keys[_TABLE]

    def ids(self) -> np.ndarray:
        return self.rows.store.ids(self.key)

    def frequencies(self, ids: np.ndarray) -> tuple[Frequencies, np.ndarray]:
        """Those of these items, and which of them are in the catalogue."""
        [pulled] = self.rows.store.pull([TableIds.of(self.key, ids)], False)
        return Frequencies.from_rows(pulled.rows), pulled.found

    def popularity(self, seen: Frequencies) -> np.ndarray:
        return seen.popularity(self.census.examples, self.census.usual_gap)

    def raw(self, ids: np.ndarray) -> pa.Table:
        """The columns of these items, as text or vectors."""
        kept = self.kept(ids)
        own = kept[self.id_column]
        kept[self.id_column] = pc.if_else(lengths_in(own) > 0, own, _as_text(ids))
        return pa.table({name: restored(kept[name], name in self.vector_columns) for name in self.columns})

    def kept(self, ids: np.ndarray) -> dict[str, pa.Array]:
        """The same as bytes. An id that is spelled as its integer has none."""
        return from_blobs(self.rows.store.blobs(self.key, ids), self.columns, len(ids))

    def update(self, seen: Sightings, admits: Callable[[np.ndarray], np.ndarray]) -> None:
        """Records the rows of the items that `admits` selects. A missing value keeps the earlier one."""
        self.additions += not seen.examples
        self.examples += seen.examples
        self.positives += int(seen.are_positive.sum())
        self.pool.offer(seen.ids)
        if len(rows := np.flatnonzero(admits(seen.ids))):
            self._write(seen, rows)
        # A census changes every item's vector, so a large catalogue has one less often.
        if self.examples - self.census.examples > self.census.items // _ITEMS_FOR_AN_EXAMPLE:
            self.census = Census(self.examples, self.positives, len(self))

    def _write(self, seen: Sightings, rows: np.ndarray) -> None:
        # A wrong date in the future must not keep later values out.
        seen = replace(seen, times=np.floor(1000 * np.minimum(seen.times, time.time())))
        seen = seen.take(rows[np.lexsort((seen.times[rows], seen.ids[rows]))])
        ids, starts, counts = np.unique(seen.ids, return_index=True, return_counts=True)
        before, _ = self.frequencies(ids)
        both = np.column_stack([counts, np.add.reduceat(seen.are_positive.astype(np.int64), starts)])
        times = seen.times[starts + counts - 1]
        after = before.begun(self.examples - seen.examples, self.census.usual_gap)
        after = after.after(both, times, self.examples) if seen.examples else after
        is_as_new = seen.times >= before.dated.repeat(counts) if seen.examples else np.ones(len(rows), bool)
        kept = self.kept(ids)
        columns = {name: _latest(seen.columns[name], starts, is_as_new, kept[name]) for name in self.columns}
        own = columns[self.id_column]
        columns[self.id_column] = pc.if_else(pc.equal(own, _as_text(ids)), pa.scalar(b"", own.type), own)
        store, clock = self.rows.store, self.rows.binding.clock
        if self.rows.configs[_TABLE].eviction == "lfu":  # only a push counts as a use
            store.push(
                [Push(TableIds.of(self.key, ids), counts.astype(np.int32), counts > 0, None, clock, [])]
            )
        store.assign(self.key, ids, after.to_rows(), clock, to_blobs(list(columns.values())))

    def get_extra_state(self) -> torch.Tensor:
        return torch.from_numpy(np.append([self.examples, self.positives, *self.census], self.pool.slots))

    def set_extra_state(self, state: Any) -> None:
        values = state.numpy(force=True)
        self.examples, self.positives, *census = values[:5].tolist()
        self.census, self.pool.slots = Census(*census), values[5:].copy()


def _as_text(ids: np.ndarray) -> pa.Array:
    return pa.array(ids).cast(pa.large_string()).view(pa.large_binary())


def _latest(values: pa.Array, starts: np.ndarray, is_as_new: np.ndarray, kept: pa.Array) -> pa.Array:
    """For each run of rows, its last value, unless that is older than one that is `kept`."""
    last = np.maximum.reduceat(np.where(lengths_in(values) > 0, np.arange(len(values)), -1), starts)
    wins = (last >= 0) & (is_as_new[last] | (lengths_in(kept) == 0))
    return pc.if_else(wins, values.take(last.clip(min=0)), kept)
