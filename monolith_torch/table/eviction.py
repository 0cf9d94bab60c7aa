"""Chooses the rows that a table over its cap evicts: exactly those of the lowest (rank, id)."""

from collections.abc import Callable

import numpy as np

from monolith_torch.kernels import heap
from monolith_torch.kernels.rows.history import COUNT_BITS, MAX_COUNT

# Under LFU, a row's count halves for every this many steps that it is unused. Without that decay, formerly
# popular rows would keep every new one out.
LFU_HALF_LIFE = 10_000
_SHARE_QUEUED = 16


class EvictionQueue:
    """A heap over the lowest-ranked rows, refilled by a scan when it runs out.

    Invariant: every row of rank at most `_bound` has an entry whose rank is at most its own. Use only
    raises a rank, so an entry that has gone stale is noticed when it comes up.
    """

    def __init__(self, policy: str) -> None:
        self._by_frequency = policy == "lfu"
        self.reset()

    def reset(self) -> None:
        self._heap, self._size, self._bound = np.empty((0, 2), np.int64), 0, -1

    def note(self, ids: np.ndarray, usage: np.ndarray) -> None:
        """Take in rows that are new, or whose entries were stale."""
        ranks = self._ranks(usage)
        low = ranks <= self._bound
        entries = np.column_stack([ranks[low], ids[low]])
        if self._size + len(entries) > len(self._heap):
            self.reset()
        else:
            heap.push(self._heap, self._size, entries)
            self._size += len(entries)

    def victims(
        self, most: int, ids: np.ndarray, usage: np.ndarray, find: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Ids that are certainly among the `most` lowest. Ask again until enough have gone."""
        if self._size == 0:
            self._refill(most, ids, usage)
        entries = np.empty((min(most, self._size), 2), np.int64)
        heap.pop(self._heap, self._size, entries)
        self._size -= len(entries)
        rows = find(entries[:, 1])
        entries, current = entries[rows >= 0], usage[rows[rows >= 0]]
        unchanged = self._ranks(current) == entries[:, 0]
        self.note(entries[~unchanged, 1], current[~unchanged])
        return entries[unchanged, 1]

    def _refill(self, most: int, ids: np.ndarray, usage: np.ndarray) -> None:
        ranks = self._ranks(usage)
        last = min(most + len(ids) // _SHARE_QUEUED, len(ids)) - 1
        self._bound = int(np.partition(ranks, last)[last])
        low = np.flatnonzero(ranks <= self._bound)
        self._heap = np.empty((2 * len(low), 2), np.int64)
        self.note(ids[low], usage[low])

    def _ranks(self, usage: np.ndarray) -> np.ndarray:
        if not self._by_frequency:
            return usage >> COUNT_BITS
        usage = usage.copy()  # from rows that lie far apart
        return (usage >> COUNT_BITS) + (LFU_HALF_LIFE * np.log2(np.maximum(usage & MAX_COUNT, 1))).astype(
            np.int64
        )
