"""Which ids earn a row: by count, by chance, or both."""

from typing import Any

from monolith_torch.kernels.compiler import inlined, subroutine
from monolith_torch.kernels.count_min import clear, estimate, note_addition, raise_to
from monolith_torch.kernels.counts import count_at, is_ready, key_of, prefetch_key, set_count, slot_of
from monolith_torch.kernels.hashing.mixing import combine, to_unit
from monolith_torch.kernels.layout import counts_of


@inlined
def has_filter(table: Any) -> bool:
    return table.min_count > 1 or table.admit_probability < 1.0


@inlined
def can_count(table: Any, incoming: int) -> bool:
    return table.min_count == 1 or table.sketch_alone != 0 or is_ready(counts_of(table), incoming)


@inlined
def prefetch_count(table: Any, id_: int) -> None:
    if table.min_count > 1:
        prefetch_key(counts_of(table), key_of(id_))


@subroutine
def forget_count(table: Any, id_: int) -> None:
    """Make an id count from zero again."""
    if table.min_count > 1:
        counts, key = counts_of(table), key_of(id_)
        set_count(counts, slot_of(counts, key), key, 0)
    if table.sketch_words:
        clear(table, id_)


@inlined
def _wins(table: Any, id_: int, lots: int) -> bool:
    if lots <= 0 or table.admit_probability == 1.0:
        return lots > 0
    chance = 1.0 - (1.0 - table.admit_probability) ** lots
    return to_unit(combine(combine(table.seed, table.step), id_)) < chance


@subroutine
def _count(table: Any, id_: int, occurrences: int) -> bool:
    counts, key = counts_of(table), key_of(id_)
    slot = slot_of(counts, key)
    before = count_at(counts, slot)
    if before == 0 and table.sketch_words:
        before = estimate(table, id_)
    after = min(before + occurrences, table.min_count)
    # Each occurrence from the `min_count`th on draws a lot.
    is_admitted = _wins(table, id_, min(before + occurrences - table.min_count + 1, occurrences))
    if table.sketch_alone:
        raise_to(table, id_, after)
    else:
        set_count(counts, slot, key, 0 if is_admitted else min(after, table.min_count - 1))
    if table.sketch_words and (before == 0 or before < after == table.min_count):
        note_addition(table)
    return is_admitted


@inlined
def admits(table: Any, id_: int, occurrences: int) -> bool:
    """Count the occurrences of an id that has no row, and say whether it gets one now."""
    return _count(table, id_, occurrences) if table.min_count > 1 else _wins(table, id_, occurrences)
