"""Partitions a data set's rows by key on disk, so that only one partition ("pile") is in memory at a time."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from monolith_torch.features.ragged import offsets_of
from monolith_torch.nn.past.scratch import empty
from monolith_torch.nn.past.timelines import KeyedEvents
from monolith_torch.table.change import shard_of

ROWS_A_PILE = 1 << 17  # about what stays in the processor's cache
_MOST_PILES = 255


class Dealt(NamedTuple):
    """Some events by pile, with the `places` that they had and the `bounds` of the piles."""

    keys: np.ndarray
    entries: np.ndarray
    places: np.ndarray
    bounds: np.ndarray


class Spill:
    """`count` is the number of entries so far. Each is known by its place among them."""

    def __init__(self, rows: int, width: int) -> None:
        self.count, self._width = 0, width
        self._piles = min(max(-(-rows // ROWS_A_PILE), 1), _MOST_PILES)
        self._files = [tempfile.TemporaryFile() for _ in range(3)]  # noqa: SIM115
        self._bounds: list[np.ndarray] = []  # of the piles, in each part that was added
        for file in self._files:
            weakref.finalize(self, file.close)

    def dealt(self, events: KeyedEvents) -> Dealt:
        """For `add`. Any thread may call this."""
        piles = shard_of(events.keys, self._piles).astype(np.uint8)
        order, sizes = piles.argsort(kind="stable"), np.bincount(piles, minlength=self._piles)
        return Dealt(events.keys.take(order), events.entries.take(order, axis=0), order, offsets_of(sizes))

    def add(self, dealt: Dealt) -> None:
        for file, part in zip(
            self._files, (dealt.keys, dealt.entries, dealt.places + self.count), strict=True
        ):
            file.write(part.reshape(-1).data)
            file.flush()
        self._bounds.append(self.count + dealt.bounds)
        self.count += len(dealt.keys)

    def __iter__(self) -> Iterator[int]:
        return iter(range(self._piles if self.count else 0))

    def pile(self, number: int) -> tuple[KeyedEvents, np.ndarray]:
        """Its entries, in the order in which they were added, and their places."""
        spans = [(int(bounds[number]), int(bounds[number + 1])) for bounds in self._bounds]
        size = sum(stop - start for start, stop in spans)
        parts = empty((size,), np.int64), empty((size, self._width)), empty((size,), np.int64)
        for file, part in zip(self._files, parts, strict=True):
            row, left = part[:1].nbytes, part.reshape(-1).view(np.uint8)
            for start, stop in spans:
                left = left[os.preadv(file.fileno(), [left[: (stop - start) * row].data], start * row) :]
        return KeyedEvents(parts[0], parts[1]), parts[2]
