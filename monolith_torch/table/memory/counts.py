"""The memory in which a table counts ids that have no row yet, as `kernels/counts.py` describes it."""

import math
import secrets
from collections.abc import Sequence

import numpy as np

from monolith_torch.kernels import counts
from monolith_torch.kernels.counts import AGE_MASK, AGE_SHIFT, AGES, KEY_MASK
from monolith_torch.table.change import Shard, ShardState

# Shares of the slots: used after a rebuild, counted at the bound, and used when a rebuild is due.
_FRESH, _AT_BOUND, _FULL = 0.7, 0.75, 0.85
_LEAST_SLOTS = 8


class Counts:
    """Counts the ids that are waiting for admission, in a hash table that grows up to `most_bytes`.

    Counts have one of four ages. Whenever the youngest fill a quarter of the capacity, all counts age and the
    oldest are dropped. That depends only on the counts, and not on when the table was rebuilt, so a run
    resumes exactly.
    """

    def __init__(self, min_count: int, most_bytes: int) -> None:
        self._highest = min_count - 1
        bits = counts.COUNT_SHIFT + self._highest.bit_length()
        width = bits if bits <= 57 else 64  # any slot must lie within eight bytes
        self._most_slots = 8 * most_bytes // width
        self._generation = int(_AT_BOUND * self._most_slots / AGES)
        self.header = np.zeros(1, counts.HEADER)
        # A secret salt means that no set of ids can be chosen to crowd one place.
        self.header[["width", "mask", "salt"]] = width, 2**bits - 1, secrets.randbits(63)
        self.header["generation"] = self._generation
        self._consumer: str | None = None  # for whom changes are marked
        self._allocate(_LEAST_SLOTS)

    def __len__(self) -> int:
        return int(self.header["size"][0])

    @property
    def nbytes(self) -> int:
        return int(self.header["slots"][0] * self.header["width"][0]) // 8 if self._highest else 0

    def reserve(self, incoming: int) -> None:
        """Get ready for a push of `incoming` ids."""
        must_rebuild, must_age = counts.needs(self.header, incoming) if self._highest else (False, False)
        if must_rebuild:
            self._rebuild(self._slots_for(len(self) + incoming), int(must_age))

    def entries(self) -> np.ndarray:
        return self._export(whole=True, unmark=False)

    def take(self, consumer: str, full: bool) -> tuple[np.ndarray, bool]:
        """Returns the entries changed since `consumer` last asked, or else all, and whether they are all.

        A rebuild drops tombstones, so all entries are returned after one. By then a sixth have changed
        anyway.
        """
        whole, self._consumer = full or consumer != self._consumer, consumer
        return self._export(whole, unmark=True), whole

    def forget(self, consumer: str) -> None:
        if consumer == self._consumer:
            self._consumer = None

    def load(self, stored: Sequence[ShardState], shard: Shard) -> None:
        """Take in this shard's part of what any shards exported, in order."""
        if any(state.has_all_counts for state in stored):
            self._allocate(_LEAST_SLOTS)
        parts = [_within(p.counts, shard) for p in stored if p.counts is not None and p.shard.overlaps(shard)]
        if not self._highest or not any(map(len, parts)):
            return
        self._rebuild(math.ceil((len(self) + sum(map(len, parts))) / _FRESH) + _LEAST_SLOTS, 0)
        for part in parts:
            counts.insert(self.header, part, self._highest)
        entries = self._fitted(self.entries())
        self._allocate(self._slots_for(len(entries)))
        counts.insert(self.header, entries, self._highest)

    def _fitted(self, entries: np.ndarray) -> np.ndarray:
        """Reassigns the ages of counts that come from more shards, or from a larger memory limit."""
        if np.bincount((entries & AGE_MASK) >> AGE_SHIFT, minlength=1).max() <= self._generation:
            return entries
        youngest = entries[np.argsort(entries & (AGE_MASK | KEY_MASK))[: AGES * self._generation]]
        return youngest & ~AGE_MASK | np.arange(len(youngest)) // self._generation << AGE_SHIFT

    def _slots_for(self, size: int) -> int:
        return min(math.ceil(size / _FRESH) + _LEAST_SLOTS, self._most_slots)

    def _allocate(self, slots: int) -> None:
        self._memory = np.zeros(slots * int(self.header["width"][0]) // 8 + 8, np.uint8)
        self.header[["slots_at", "slots", "room"]] = self._memory.ctypes.data, slots, int(_FULL * slots)
        self.header[["used", "size", "young"]] = 0, 0, 0
        self._consumer = None

    def _rebuild(self, slots: int, ageing: int) -> None:
        header, _kept_alive = self.header.copy(), self._memory
        self._allocate(slots)
        counts.move(header, self.header, ageing)

    def _export(self, whole: bool, unmark: bool) -> np.ndarray:
        out = np.empty(int(self.header["used"][0]), np.int64)
        return out[: counts.export(self.header, whole, unmark, out)] if len(out) else out


def _within(entries: np.ndarray, shard: Shard) -> np.ndarray:
    """If the number of shards does not divide that of keys, a shard also keeps counts that it never needs."""
    known = math.gcd(counts.KEYS, shard.count)
    return entries if known == 1 else entries[((entries & KEY_MASK) - 1) % known == shard.index % known]
