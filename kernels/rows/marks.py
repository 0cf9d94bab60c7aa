"""Which rows have changed, and which are still to be saved.

A row's mark has a bit for each consumer of changes. `pending` is a set of row numbers, as a bit for each.
"""

import numpy as np

from monolith_torch.kernels.compiler import kernel
from monolith_torch.kernels.cuckoo import ABSENT

CHANGED = 0xFF
_LOW_BITS = np.uint64(0x0101010101010101)
_GATHER = np.uint64(0x0102040810204080)  # as a factor, takes each byte's low bit to the top byte


@kernel
def take_marks(marks: np.ndarray, bit: int, pending: np.ndarray) -> None:
    """Move one consumer's bits to `pending`. Each element of `marks` has those of eight rows."""
    shift = np.uint64(bit)
    for number in range(len(marks)):
        own = marks[number] >> shift & _LOW_BITS
        marks[number] ^= own << shift
        pending[number] = own * _GATHER >> np.uint64(56)


@kernel
def follow_removal(marks: np.ndarray, size: int, gaps: np.ndarray) -> None:
    """Move the marks as `cuckoo.remove` has moved the rows, of which there were `size`."""
    for position in range(len(gaps)):
        if gaps[position] != ABSENT:
            size -= 1
            marks[gaps[position]] = marks[size]


@kernel
def take_among(pending: np.ndarray, size: int, rows: np.ndarray, taken: np.ndarray) -> int:
    """Move those of `rows` that are pending to `taken`, and return how many. None from `size` on is."""
    count = 0
    for position in range(len(rows)):
        row = rows[position]
        if 0 <= row < size:
            taken[count] = row
            count += pending[row >> 3] >> (row & 7) & 1
            pending[row >> 3] &= ~(1 << (row & 7))
    return count


@kernel
def take_next(pending: np.ndarray, size: int, row: int, taken: np.ndarray) -> tuple[int, int]:
    """Fill `taken` from `row` on. Return how many there were, and the row to go on from."""
    count = 0
    while row < size and count < len(taken):
        if pending[row >> 3] == 0:
            row = (row | 7) + 1
            continue
        taken[count] = row
        count += pending[row >> 3] >> (row & 7) & 1
        pending[row >> 3] &= ~(1 << (row & 7))
        row += 1
    return count, row
