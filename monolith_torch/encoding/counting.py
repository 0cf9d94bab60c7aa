"""Counting more distinct keys than fit in memory: tally pieces, then merge one range of keys at a time.

Both engines count with these functions. They differ only in how the pieces of a range come together.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from monolith_torch.data import Dataset
from monolith_torch.encoding.index import feature_keys
from monolith_torch.features.ragged import Ragged

# How many keys are sorted at once, and how many tallied keys are merged at once.
KEYS_A_TALLY = 1 << 23
KEYS_A_MERGE = 1 << 21


@dataclass(frozen=True)
class Tally:
    """The sorted distinct keys of the feature with the index `feature`, and the count of each."""

    feature: int
    keys: np.ndarray
    counts: np.ndarray

    def cuts(self, ranges: int) -> np.ndarray:
        """Where each of `ranges` equal ranges of keys starts, and where the last ends."""
        starts = np.arange(ranges, dtype=np.uint64) * np.uint64((2**64 - 1) // ranges)
        return np.append(np.searchsorted(self.keys, starts), len(self.keys))


@dataclass(frozen=True)
class Merged:
    """The kept keys of one range. `totals` has each feature's occurrences, distinct and kept values."""

    keys: np.ndarray
    totals: np.ndarray


def tallies(parts: Iterable[Dataset]) -> Iterator[Tally]:
    held: dict[int, list[np.ndarray]] = defaultdict(list)
    size = 0
    for part in parts:
        for examples in map(part.encode, part.windows()):
            for feature, (name, table) in enumerate(part.features.tables.items()):
                held[feature].append(feature_keys(table, Ragged.from_arrow(examples[name]).ids))
                size += len(held[feature][-1])
            if size >= KEYS_A_TALLY:
                yield from _drain(held)
                size = 0
    yield from _drain(held)


def _drain(held: dict[int, list[np.ndarray]]) -> Iterator[Tally]:
    for feature in list(held):
        keys = np.concatenate(held.pop(feature))
        keys.sort()
        firsts = _firsts(keys)
        yield Tally(feature, keys[firsts], np.diff(firsts, append=len(keys)))


def _firsts(sorted_keys: np.ndarray) -> np.ndarray:
    is_first = np.ones(len(sorted_keys), bool)
    np.not_equal(sorted_keys[1:], sorted_keys[:-1], out=is_first[1:])
    return np.flatnonzero(is_first)


def merge(pieces: Iterable[Tally], features: int, min_count: int) -> Merged:
    """Add up all the tallies of one range of keys."""
    by_feature = defaultdict(list)
    for piece in pieces:
        by_feature[piece.feature].append(piece)
    kept, totals = [np.empty(0, np.uint64)], np.zeros((features, 3), np.int64)
    for feature, own in by_feature.items():
        keys, counts = np.concatenate([p.keys for p in own]), np.concatenate([p.counts for p in own])
        if len(own) > 1:
            order = np.argsort(keys)
            keys = keys[order]
            firsts = _firsts(keys)
            keys, counts = keys[firsts], np.add.reduceat(counts[order], firsts)
        kept.append(keys[counts >= min_count])
        totals[feature] = counts.sum(), len(keys), len(kept[-1])
    keys = np.sort(np.concatenate(kept))
    return Merged(keys[_firsts(keys)], totals)
