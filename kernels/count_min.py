"""The count-min sketches of stored format 1. No id can be read out of one, so a table keeps it as it is.

An id's four counters share a cache line. All are halved whenever the sketch has taken one addition for every
_COUNTERS_PER_ADDITION counters, and once none is left the table lets go of it.
"""

from typing import Any

import numpy as np

from monolith_torch.kernels.compiler import accessor, inlined, subroutine
from monolith_torch.kernels.hashing.mixing import mix
from monolith_torch.kernels.intrinsics.memory import array_at

LINE_WORDS = 8
_COUNTERS_PER_ADDITION = 16
_DEPTH = 4


@accessor
def _sketch(table: Any) -> np.ndarray:
    return array_at(table.sketch_at, table.sketch_words, np.int64)


@inlined
def _counter(table: Any, id_: int, depth: int) -> tuple[np.int64, np.int64]:
    """The word and the shift of one of an id's counters. Each depth has two of the line's words."""
    hashed = mix(id_)
    line = np.int64((hashed >> np.uint64(32)) * np.uint64(table.sketch_words // LINE_WORDS) >> np.uint64(32))
    byte = np.int64(hashed) >> (8 * depth)
    return line * LINE_WORDS + 2 * depth + (byte >> 6 & 1), byte & 63 & -table.sketch_bits


@subroutine
def estimate(table: Any, id_: int) -> int:
    least = full = (1 << table.sketch_bits) - 1
    for depth in range(_DEPTH):
        word, shift = _counter(table, id_, depth)
        least = min(least, (_sketch(table)[word] >> shift) & full)
    return least


@subroutine
def raise_to(table: Any, id_: int, count: int) -> None:
    sketch, full = _sketch(table), (1 << table.sketch_bits) - 1
    for depth in range(_DEPTH):
        word, shift = _counter(table, id_, depth)
        sketch[word] += max(count - ((sketch[word] >> shift) & full), 0) << shift


@subroutine
def note_addition(table: Any) -> None:
    sketch = _sketch(table)
    table.sketch_additions += 1
    if table.sketch_additions * _COUNTERS_PER_ADDITION * table.sketch_bits < 64 * len(sketch):
        return
    all_but_top_bits = left = table.sketch_additions = 0
    for shift in range(0, 64, table.sketch_bits):
        all_but_top_bits |= ((1 << (table.sketch_bits - 1)) - 1) << shift
    for word in range(len(sketch)):
        sketch[word] = (sketch[word] >> 1) & all_but_top_bits
        left |= sketch[word]
    if left == 0 and not table.sketch_alone:
        table.sketch_words = 0


@inlined
def clear(table: Any, id_: int) -> None:
    """One cleared counter makes an id count from zero, and disturbs other ids least."""
    word, shift = _counter(table, id_, 0)
    _sketch(table)[word] &= ~(((1 << table.sketch_bits) - 1) << shift)
