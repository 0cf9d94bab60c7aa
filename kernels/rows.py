"""Finding, adding and removing the rows of tables.

A kernel that takes `first, last, tables, offsets` works on `tables[first:last]`, where table `t` has
`ids[offsets[t] : offsets[t + 1]]`. Threads run it on separate ranges.
"""

from typing import Any

import numpy as np

from monolith_torch.kernels.admission import admits, can_count, forget_count, has_filter, prefetch_count
from monolith_torch.kernels.compiler import inlined, kernel, subroutine
from monolith_torch.kernels.cuckoo import (
    ABSENT,
    add,
    get,
    get_many,
    grow_for,
    prefetch_ahead,
    replace,
    view_of,
)
from monolith_torch.kernels.hashing.first_values import draw
from monolith_torch.kernels.intrinsics.memory import AHEAD, array_at, prefetch_row
from monolith_torch.kernels.intrinsics.openmp import parallel_kernel
from monolith_torch.kernels.intrinsics.simd import SIMD_WIDTH, load, store
from monolith_torch.kernels.layout import (
    COUNT_BITS,
    ID,
    MAX_COUNT,
    NO_CLOCK,
    SEEN,
    USAGE,
    index_of,
    meta_of,
    state_of,
    table_at,
    table_in_turn,
    weights_of,
)

ANY_RULE = -1


@inlined
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for start in range(0, len(target), SIMD_WIDTH):
        store(target, start, load(source, start))


@inlined
def _clear(target: np.ndarray) -> None:
    for start in range(0, len(target), SIMD_WIDTH):
        store(target, start, 0.0)


@subroutine
def _gather(table: Any, ids: np.ndarray, rows: np.ndarray, fill: bool, out: np.ndarray) -> None:
    weights = weights_of(table)
    for position in range(-AHEAD, len(ids)):
        if position + AHEAD < len(ids):
            prefetch_row(weights, max(rows[position + AHEAD], 0))
        if position < 0:
            continue
        if rows[position] != ABSENT:
            _copy(weights[rows[position]], out[position])
        elif fill:
            draw(table, ids[position], out[position])
        else:
            _clear(out[position])


@parallel_kernel
def pull(
    first: int,
    last: int,
    tables: np.ndarray,
    offsets: np.ndarray,
    ids: np.ndarray,
    training: bool,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each id's row number to `rows` and its weights to `out`. No table changes."""
    for number in range(first, last):
        table, start, stop = table_in_turn(tables, number), offsets[number], offsets[number + 1]
        get_many(index_of(table), ids[start:stop], rows[start:stop])
        _gather(table, ids[start:stop], rows[start:stop], training and not has_filter(table), out[start:stop])


@kernel
def find_unprepared(
    tables: np.ndarray, offsets: np.ndarray, rules: np.ndarray, unprepared: np.ndarray
) -> int:
    """List the tables that lack the room for a push, or the optimizer state. Return how many."""
    count = 0
    for number in range(len(tables)):
        table, incoming = table_in_turn(tables, number), offsets[number + 1] - offsets[number]
        ready = index_of(table).size + incoming <= table.room
        ready &= table.log_before == 0 or table.log_size + incoming <= table.log_room
        ready &= can_count(table, incoming)
        for segment in range(len(rules)):
            ready &= rules[segment] == ANY_RULE or rules[segment] == table.rules[segment]
        if not ready:
            unprepared[count] = number
            count += 1
    return count


@subroutine
def _append(table: Any, id_: int) -> int:
    """Give an id the next row, with all but its weights made new."""
    row = index_of(table).size
    add(index_of(table), id_, row)
    meta = meta_of(table)
    meta[row, ID], meta[row, SEEN], meta[row, USAGE] = id_, NO_CLOCK, 0
    _clear(state_of(table)[row])
    table.admitted += 1
    return row


@inlined
def _touch(table: Any, row: int, count: int, clock: int) -> None:
    meta = meta_of(table)
    entry = meta[np.uint64(row)]
    if entry[USAGE] >> COUNT_BITS < table.log_before:
        array_at(table.log_at, table.log_room, np.int64)[table.log_size] = entry[ID]
        table.log_size += 1
    if count:  # otherwise it learns, as a sampled negative does, but has not been seen
        entry[USAGE] = table.step << COUNT_BITS | min((entry[USAGE] & MAX_COUNT) + count, MAX_COUNT)
        entry[SEEN] = max(entry[SEEN], clock)


@inlined
def _touch_guessed(table: Any, ids: np.ndarray, counts: np.ndarray, clock: int, rows: np.ndarray) -> int:
    """Mark the use of each row that is indeed its id's. Make the others ABSENT, and return how many."""
    meta, size, wrong = meta_of(table), np.uint64(index_of(table).size), 0
    for position in range(min(AHEAD, len(ids))):
        prefetch_row(meta, max(rows[position], 0))
    for position in range(len(ids)):
        prefetch_row(meta, max(rows[min(position + AHEAD, len(ids) - 1)], 0))
        row = np.uint64(rows[position])
        if row < size and meta[row, ID] == ids[position]:
            _touch(table, row, counts[position], clock)
        else:
            rows[position] = ABSENT
            wrong += 1
    return wrong


@subroutine
def _admit(
    table: Any,
    ids: np.ndarray,
    counts: np.ndarray,
    missed: np.ndarray,
    first_values: np.ndarray,
    clock: int,
    rows: np.ndarray,
) -> None:
    """Find, or make, the rows that are ABSENT so far."""
    index, weights = index_of(table), weights_of(table)
    for position in range(-AHEAD, len(ids)):
        view = view_of(index)
        if position + AHEAD < len(ids) and rows[position + AHEAD] == ABSENT:
            prefetch_ahead(view, ids, position)
            prefetch_count(table, ids[position + AHEAD])
        if position < 0 or rows[position] != ABSENT:
            continue
        id_ = ids[position]
        row = get(view, id_)
        # An id that the pull found, and that is gone now, was evicted meanwhile: its gradient is dropped.
        if row == ABSENT and missed[position] and counts[position] > 0:
            if not admits(table, id_, counts[position]):
                table.refused += 1
            elif len(first_values):
                row = _append(table, id_)
                _copy(first_values[position], weights[row])
            else:
                row = _append(table, id_)
                draw(table, id_, weights[row])
        if row != ABSENT:
            rows[position] = row
            _touch(table, row, counts[position], clock)


@parallel_kernel
def begin_push(
    first: int,
    last: int,
    tables: np.ndarray,
    offsets: np.ndarray,
    ids: np.ndarray,
    counts: np.ndarray,
    missed: np.ndarray,
    first_values: np.ndarray,
    clock: int,
    guessed: bool,
    rows: np.ndarray,
) -> None:
    """Count, admit and insert, and write each id's row number to `rows`. `first_values` may be empty.

    If `guessed`, `rows` holds what the pull found. A right guess saves a probe, and a wrong one does no harm.
    """
    for number in range(first, last):
        table, run = table_in_turn(tables, number), slice(offsets[number], offsets[number + 1])
        table.step += 1
        if not guessed:
            get_many(index_of(table), ids[run], rows[run])
        unknown = _touch_guessed(table, ids[run], counts[run], clock, rows[run])
        if unknown:
            grow_for(index_of(table), unknown)
            _admit(table, ids[run], counts[run], missed[run], first_values[run], clock, rows[run])


@kernel
def claim(address: int, ids: np.ndarray, rows: np.ndarray) -> None:
    """Write each id's row number to `rows`, adding rows past any filter. The caller sets their weights."""
    table = table_at(address)
    index = index_of(table)
    for position in range(-AHEAD, len(ids)):
        prefetch_ahead(view_of(index), ids, position)
        if position >= 0:
            grow_for(index, 1)
            row = get(view_of(index), ids[position])
            rows[position] = row if row != ABSENT else _append(table, ids[position])


@kernel
def remove(address: int, ids: np.ndarray) -> None:
    """Remove the rows of those ids that have one. The last row fills each gap, so rows stay packed."""
    table = table_at(address)
    index, meta, weights, state = index_of(table), meta_of(table), weights_of(table), state_of(table)
    view = view_of(index)
    last_ids = meta[: index.size, ID][::-1]
    for position in range(-AHEAD, len(ids)):
        prefetch_ahead(view, ids, position)
        if position < len(ids) - AHEAD:
            prefetch_ahead(view, last_ids, position)
        if 0 <= position + AHEAD // 2 < len(ids):
            coming = max(get(view, ids[position + AHEAD // 2]), 0)
            prefetch_row(meta, coming)
            prefetch_row(weights, coming)
            prefetch_row(state, coming)
        row = get(view, ids[position]) if position >= 0 else ABSENT
        if row == ABSENT:
            continue
        index.size -= 1
        replace(view, meta[index.size, ID], row)
        replace(view, ids[position], ABSENT)
        forget_count(table, ids[position])
        for column in range(meta.shape[1]):
            meta[row, column] = meta[index.size, column]
        _copy(weights[index.size], weights[row])
        _copy(state[index.size], state[row])
