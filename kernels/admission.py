"""Which ids earn a row: by count, by chance, or both.

Counts live in a count-min sketch with conservative update. An id's four counters share a cache line, and
are as narrow as the threshold allows. All counters are halved whenever the sketch has taken one addition
for every COUNTERS_PER_ADDITION counters, so it never fills up.
"""

from typing import Any

import numpy as np

from monolith_torch.kernels.compiler import accessor, inlined, subroutine
from monolith_torch.kernels.memory import array_at, prefetch
from monolith_torch.kernels.mixing import combine, mix, to_unit

LINE_WORDS = 8
COUNTERS_PER_ADDITION = 16
_DEPTH = 4


@inlined
def has_filter(table: Any) -> bool:
    return table.min_count > 1 or table.admit_probability < 1.0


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


@inlined
def prefetch_count(table: Any, id_: int) -> None:
    if table.min_count > 1:
        prefetch(_sketch(table), _counter(table, id_, 0)[0])


@subroutine
def _age(table: Any) -> None:
    all_but_top_bits = 0
    for shift in range(0, 64, table.sketch_bits):
        all_but_top_bits |= ((1 << (table.sketch_bits - 1)) - 1) << shift
    sketch = _sketch(table)
    for word in range(len(sketch)):
        sketch[word] = (sketch[word] >> 1) & all_but_top_bits
    table.sketch_additions = 0


@subroutine
def _count(table: Any, id_: int, occurrences: int) -> int:
    """Add to an id's count, up to the threshold. Return how many occurrences reach that."""
    sketch, full = _sketch(table), (1 << table.sketch_bits) - 1
    before = full
    for depth in range(_DEPTH):
        word, shift = _counter(table, id_, depth)
        before = min(before, (sketch[word] >> shift) & full)
    after = min(before + occurrences, table.min_count)
    for depth in range(_DEPTH):
        word, shift = _counter(table, id_, depth)
        sketch[word] += max(after - ((sketch[word] >> shift) & full), 0) << shift
    # Only an id's first addition takes new counters; a high threshold must not hasten the ageing.
    table.sketch_additions += before == 0 or (after == table.min_count and before < after)
    if table.sketch_additions * COUNTERS_PER_ADDITION * table.sketch_bits >= 64 * len(sketch):
        _age(table)
    return min(before + occurrences - table.min_count + 1, occurrences)


@inlined
def forget_count(table: Any, id_: int) -> None:
    """Make an id count from zero again. One cleared counter does that, and disturbs other ids least."""
    if table.min_count > 1:
        word, shift = _counter(table, id_, 0)
        _sketch(table)[word] &= ~(((1 << table.sketch_bits) - 1) << shift)


@inlined
def admits(table: Any, id_: int, occurrences: int) -> bool:
    """Count the occurrences of an id that has no row, and say whether it gets one now."""
    lots = _count(table, id_, occurrences) if table.min_count > 1 else occurrences
    if lots <= 0 or table.admit_probability == 1.0:
        return lots > 0
    chance = 1.0 - (1.0 - table.admit_probability) ** lots
    return to_unit(combine(combine(table.seed, table.step), id_)) < chance
