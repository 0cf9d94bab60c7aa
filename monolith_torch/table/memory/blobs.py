"""Bytes of any length that go with a row, such as an item's name. They travel and expire with it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from monolith_torch.kernels.retrieval.spans import copy_spans
from monolith_torch.table.codec import record
from monolith_torch.table.memory.cuckoo_map import CuckooMap

_HEAD = 8  # in the heap, a blob comes after its length


@record("Blobs")
@dataclass(frozen=True)
class Blobs:
    """Row `i` has the bytes `data[offsets[i] : offsets[i + 1]]`."""

    data: np.ndarray
    offsets: np.ndarray

    @classmethod
    def gathered(cls, source: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> "Blobs":
        offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        data = np.empty(offsets[-1], np.uint8)
        copy_spans(source, np.ascontiguousarray(starts), np.diff(offsets), data, offsets)
        return cls(data, offsets)

    @classmethod
    def joined(cls, parts: Sequence["Blobs | None"], rows: Sequence[int]) -> "Blobs | None":
        """A part of None stands for so many rows that have none."""
        if all(part is None for part in parts):
            return None
        lengths = [
            p.lengths if p else np.zeros(count, np.int64) for p, count in zip(parts, rows, strict=True)
        ]
        data = np.concatenate([part.data for part in parts if part])
        return cls(data, np.concatenate([[0], *lengths]).cumsum())

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def take(self, rows: np.ndarray) -> "Blobs":
        return self.gathered(self.data, self.offsets[:-1][rows], self.lengths[rows])

    def fits(self, rows: int) -> bool:
        """Kernels check no bounds."""
        data, offsets = self.data, self.offsets
        if (data.dtype, data.ndim, offsets.dtype, offsets.shape) != (np.uint8, 1, np.int64, (rows + 1,)):
            return False
        return offsets[0] == 0 and offsets[-1] == len(data) and self.lengths.min(initial=0) >= 0


class BlobHeap:
    """The blobs of one table, by id. New ones go to the end, and a full heap is copied less its garbage."""

    def __init__(self) -> None:
        self._places, self._heap, self._end = CuckooMap(), np.zeros(_HEAD, np.uint8), 0

    @property
    def nbytes(self) -> int:
        return self._heap.nbytes + self._places.nbytes

    def get(self, ids: np.ndarray) -> Blobs:
        places = self._places.find(ids)
        lengths = np.where(places < 0, 0, self._heap.view(np.int64)[places.clip(min=0) // _HEAD])
        return Blobs.gathered(self._heap, places + _HEAD, lengths)

    def put(self, ids: np.ndarray, blobs: Blobs) -> None:
        self.erase(ids)
        if self._end + _sizes(blobs).sum() > len(self._heap):
            held = self._places.items()[0]
            kept = self.get(held)
            self._heap, self._end = np.zeros(2 * (_sizes(kept).sum() + _sizes(blobs).sum()), np.uint8), 0
            self._append(held, kept)
        self._append(ids, blobs)

    def erase(self, ids: np.ndarray) -> None:
        self._places.erase(ids)

    def _append(self, ids: np.ndarray, blobs: Blobs) -> None:
        sizes, lengths = _sizes(blobs), blobs.lengths
        places, has = self._end + sizes.cumsum() - sizes, sizes > 0
        self._heap.view(np.int64)[places[has] // _HEAD] = lengths[has]
        copy_spans(blobs.data, blobs.offsets, lengths, self._heap, places + _HEAD)
        self._places.insert(ids[has], places[has])
        self._end += int(sizes.sum())


def _sizes(blobs: Blobs) -> np.ndarray:
    """In the heap, where lengths are aligned. An empty blob takes no room."""
    lengths = blobs.lengths
    return np.where(lengths > 0, _HEAD + -(-lengths // _HEAD) * _HEAD, 0)
