"""Copying encoded columns into a few arrays, at a cost that depends on the rows and not on the columns."""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from monolith_torch.features.ragged import ID_LISTS

_POINTER_OF = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class EncodedColumns:
    """Reads the named id columns `lists`, and the float columns `floats` with their sizes."""

    def __init__(
        self, examples: pa.Table, lists: tuple[str, ...], floats: tuple[tuple[str, int], ...]
    ) -> None:
        schema, names = _schema(lists, floats)
        self._rows, self._lists = len(examples), len(lists)
        self._sizes = np.array([size for _, size in floats], np.int64)
        # Kernels read whatever lies at an address, so the types must be just these.
        if not (examples := examples.select(names)).schema.equals(schema):
            examples = examples.cast(schema)
        if self._rows:
            [batch] = examples.combine_chunks().to_batches()
            _, self._capsule = batch.__arrow_c_array__()  # which keeps the memory alive
            self._address = _POINTER_OF(self._capsule, b"arrow_array")

    def lists(self, places: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
        """Return the ids, the offsets of each list and of each column, and whether each list has one id."""
        from monolith_torch.kernels.columns import copy_lists, measure_lists

        columns, starts = np.asarray(places, np.int64), np.zeros(len(places) + 1, np.int64)
        offsets = np.empty(len(places) * self._rows + 1, np.int64)
        offsets[0] = 0
        if len(offsets) == 1:
            return np.empty(0, np.int64), offsets, starts, False
        measure_lists(self._address, columns, starts)
        items = np.empty(starts[-1], np.int64)
        return items, offsets, starts, copy_lists(self._address, columns, items, offsets[1:])

    def floats(self, places: slice) -> np.ndarray:
        """Float32 [rows, the sum of their sizes]."""
        from monolith_torch.kernels.columns import stack_floats

        sizes = self._sizes[places]
        matrix = np.empty((self._rows, sizes.sum()), np.float32)
        if matrix.size:
            columns = np.arange(self._lists, self._lists + len(self._sizes))[places]
            stack_floats(self._address, columns, sizes, matrix)
        return matrix


@functools.lru_cache(64)
def _schema(lists: tuple[str, ...], floats: tuple[tuple[str, int], ...]) -> tuple[pa.Schema, list[str]]:
    fields = [(name, ID_LISTS) for name in lists]
    fields += [(name, pa.float32() if size == 1 else pa.list_(pa.float32(), size)) for name, size in floats]
    return pa.schema(fields), [name for name, _ in fields]
