"""A compact counter for each of very many rows, where whole ranges mostly have the same count."""

import base64
import bisect
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

Packed = int | dict[str, Any]  # one count for all of a stretch, or its compressed array


class RowCounts:
    """Rows are numbered consecutively through the ranges (stretches), in the order they were added."""

    def __init__(self) -> None:
        self.starts = [0]
        self._packed: dict[int, Packed] = {}
        self._arrays: dict[int, np.ndarray] = {}

    def append(self, rows: int, packed: Packed = 0) -> None:
        self._packed[len(self.starts) - 1] = packed
        self.starts.append(self.starts[-1] + rows)

    def __getitem__(self, numbers: np.ndarray) -> np.ndarray:
        """A row past the last has 0."""
        counts = np.zeros(len(numbers), np.int32)
        for stretch, places, rows in self._by_stretch(numbers):
            counts[places] = self._array(stretch)[rows]
        return counts

    def __setitem__(self, numbers: np.ndarray, counts: np.ndarray) -> None:
        for stretch, places, rows in self._by_stretch(numbers):
            array, own = self._array(stretch), counts[places]
            kind = np.promote_types(array.dtype, np.min_scalar_type(own.max()))
            self._arrays[stretch] = array = array.astype(kind, copy=not array.flags.writeable)
            array[rows] = own
            self._packed.pop(stretch, None)

    def packed(self, stretch: int) -> Packed:
        if stretch not in self._packed:
            array = self._arrays[stretch]
            if array.min() == array.max():
                self._packed[stretch] = int(self._arrays.pop(stretch)[0])
            else:
                content = base64.b64encode(pa.compress(array.data, "zstd", asbytes=True)).decode()
                self._packed[stretch] = {"dtype": array.dtype.str, "zstd": content}
        return self._packed[stretch]

    def _array(self, stretch: int) -> np.ndarray:
        if stretch not in self._arrays:
            packed, rows = self._packed[stretch], self.starts[stretch + 1] - self.starts[stretch]
            if isinstance(packed, int):
                return np.broadcast_to(np.array(packed, np.min_scalar_type(packed)), rows)
            kind = np.dtype(packed["dtype"])
            content = pa.decompress(
                base64.b64decode(packed["zstd"]), rows * kind.itemsize, "zstd", asbytes=True
            )
            self._arrays[stretch] = np.frombuffer(content, kind)
        return self._arrays[stretch]

    def _by_stretch(self, numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray | slice, np.ndarray]]:
        """Each stretch that has some of the rows, their places in `numbers`, and their places in it."""
        count = len(self.starts) - 1
        first = bisect.bisect(self.starts, numbers.min()) - 1 if len(numbers) else count
        if first < count and numbers.max() < self.starts[first + 1]:
            yield first, slice(None), numbers - self.starts[first]
            return
        stretches = np.searchsorted(self.starts, numbers, side="right") - 1
        sizes = np.bincount(stretches)
        # Small integers sort in linear time.
        order = np.argsort(stretches.astype(np.min_scalar_type(count)), kind="stable")
        stops = sizes.cumsum()
        for stretch in np.flatnonzero(sizes[:count]).tolist():
            places = order[stops[stretch] - sizes[stretch] : stops[stretch]]
            yield stretch, places, numbers[places] - self.starts[stretch]
