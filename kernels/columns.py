"""Copying the columns of an Arrow record batch end to end, in one call however many they are.

`batch` is the address of its `ArrowArray`, from Arrow's C data interface. No column has nulls.
"""

from typing import Any

import numpy as np

from monolith_torch.kernels.compiler import accessor, inlined, kernel
from monolith_torch.kernels.intrinsics.memory import array_at

_FIELDS = ("length", "null_count", "offset", "n_buffers", "n_children", "buffers", "children")
_ARROW_ARRAY = np.dtype([(name, np.int64) for name in _FIELDS])


@inlined
def _child(address: int, number: int) -> int:
    return array_at(_array(address).children, number + 1, np.int64)[number]


@inlined
def _array(address: int) -> Any:
    return array_at(address, 1, _ARROW_ARRAY)[0]


@inlined
def _data(address: int, item_size: int) -> int:
    """Where the array's values begin, or a list's offsets. The first buffer is that of the nulls."""
    array = _array(address)
    return array_at(array.buffers, 2, np.int64)[1] + array.offset * item_size


@accessor
def _list_offsets(column: int) -> np.ndarray:
    return array_at(_data(column, 8), _array(column).length + 1, np.int64)


@kernel
def measure_lists(batch: int, columns: np.ndarray, starts: np.ndarray) -> None:
    """Write where the items of each of these large lists begin, once they are laid end to end."""
    starts[0] = 0
    for place in range(len(columns)):
        offsets = _list_offsets(_child(batch, columns[place]))
        starts[place + 1] = starts[place] + offsets[-1] - offsets[0]


@kernel
def copy_lists(batch: int, columns: np.ndarray, items: np.ndarray, ends: np.ndarray) -> bool:
    """Copy large lists of int64, and where each ends. Return whether every one has just one item."""
    start = others = 0
    for place in range(len(columns)):
        column = _child(batch, columns[place])
        offsets = _list_offsets(column)
        first, rows = offsets[0], len(offsets) - 1
        source = array_at(_data(_child(column, 0), 8) + 8 * first, offsets[-1] - first, np.int64)
        target, own_ends, stops = items[start:], ends[place * rows :], offsets[1:]
        for at in range(len(source)):
            target[at] = source[at]
        for row in range(rows):
            own_ends[row] = stops[row] - first + start
            others += stops[row] - offsets[row] != 1
        start += len(source)
    return others == 0


@kernel
def stack_floats(batch: int, columns: np.ndarray, sizes: np.ndarray, matrix: np.ndarray) -> None:
    """Set columns of float32 side by side. One whose size is above 1 is a list of so many."""
    start = 0
    for place in range(len(columns)):
        column, size = _child(batch, columns[place]), sizes[place]
        at = _data(column, 4) if size == 1 else _data(_child(column, 0), 4) + 4 * size * _array(column).offset
        source = array_at(at, (len(matrix), size), np.float32)
        if size == 1:
            for row in range(len(matrix)):
                matrix[row, np.uint64(start)] = source[row, 0]
        else:
            for row in range(len(matrix)):
                own, target = source[row], matrix[row, start:]
                for part in range(size):
                    target[part] = own[part]
        start += size
