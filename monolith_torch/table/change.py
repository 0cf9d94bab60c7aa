"""The record of change. Snapshots, incremental checkpoints and serving deltas are all lists of these."""

from dataclasses import dataclass, field

import numpy as np

from monolith_torch.kernels.hashing import routing
from monolith_torch.table.codec import record
from monolith_torch.table.memory.blobs import Blobs

# In place of an optimizer's rule: the rows had state, which was left behind. They cannot be trained.
STATE_DROPPED = -2


@record("Shard")
@dataclass(frozen=True)
class Shard:
    """One of `count` disjoint parts of all ids."""

    index: int = 0
    count: int = 1

    def owns(self, ids: np.ndarray) -> np.ndarray:
        return shard_of(ids, self.count) == self.index

    def overlaps(self, other: "Shard") -> bool:
        return self.count != other.count or self.index == other.index


def shard_of(ids: np.ndarray, count: int) -> np.ndarray:
    shards = np.empty(len(ids), np.int64)
    routing.hash_into(ids, routing.SHARD_SALT, count, shards)
    return shards


@record("Change")
@dataclass(frozen=True)
class Change:
    """These rows, and these deletions.

    `weights` have any form of `memory/precision.py`. `state` is the optimizer's, laid out by `rules`;
    `history` is when each row was last seen, and its usage. Serving needs neither. A full export begins with
    a change that `replaces` all rows of a shard. `blobs` has the bytes that go with each row, if any do.
    """

    table: str
    ids: np.ndarray
    weights: np.ndarray
    removed: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    state: np.ndarray | None = None
    rules: tuple[int, ...] | None = None
    history: np.ndarray | None = None
    replaces: Shard | None = None
    blobs: Blobs | None = None

    @property
    def nbytes(self) -> int:
        arrays = self.ids, self.weights, self.removed, self.state, self.history
        return sum(each.nbytes for each in arrays if each is not None) + (
            len(self.blobs.data) if self.blobs else 0
        )

    def within(self, shard: Shard) -> "Change":
        """The part of this change that concerns one shard."""
        if shard.count == 1:
            return self
        own = shard.owns(self.ids)
        return Change(
            self.table,
            self.ids[own],
            self.weights[own],
            self.removed[shard.owns(self.removed)],
            None if self.state is None else self.state[own],
            self.rules,
            None if self.history is None else self.history[own],
            self.replaces,
            self.blobs and self.blobs.take(own),
        )


@record("Progress")
@dataclass(frozen=True)
class ShardState:
    """All that a shard of a table knows besides its rows.

    `counts` are entries of `kernels/counts.py`: all, or those changed since the record before. The `sketch`
    is empty unless the table was loaded from stored format 1.
    """

    table: str
    shard: Shard
    step: int
    admitted: int
    refused: int
    expired: int
    evicted: int
    sketch_bits: int
    sketch_additions: int
    sketch: np.ndarray
    counts: np.ndarray | None = None
    has_all_counts: bool = True
