"""Reading the rows of a batch, and making those that it lacks.

Table `t` has `ids[offsets[t] : offsets[t + 1]]`. A kernel that takes a `precision` passes over the tables of
any other. `kind` is an empty array of that precision's type, so that each is compiled apart, if it is used.
"""

from typing import Any

import numpy as np

from monolith_torch.kernels.admission import admits, can_count, forget_count, has_filter, prefetch_count
from monolith_torch.kernels.compiler import inlined, kernel, subroutine
from monolith_torch.kernels.cuckoo import (
    ABSENT,
    ID_BYTES,
    append,
    confirm,
    find_rows,
    get,
    grow_for,
    guess_rows,
    prefetch_id,
    view_of,
)
from monolith_torch.kernels.hashing.first_values import draw
from monolith_torch.kernels.intrinsics.memory import AHEAD, field, prefetch_front
from monolith_torch.kernels.intrinsics.openmp import parallel_kernel, tables_within
from monolith_torch.kernels.intrinsics.simd import SIMD_WIDTH, clear, copy, load, store
from monolith_torch.kernels.layout import index_of, marks_of, table_at, table_in_turn
from monolith_torch.kernels.rows.history import begin_history, place_of
from monolith_torch.kernels.rows.marks import CHANGED

ANY_RULE = -1


@inlined
def _read_weights(row: np.ndarray, kind: np.ndarray, out: np.ndarray) -> None:
    weights = field(row, ID_BYTES, len(out), kind.dtype)
    if kind.itemsize > 1:
        copy(weights, out)
        return
    scale = field(row, ID_BYTES + len(out), 1, np.float32)[0]  # which follows a row of int8
    for start in range(0, len(out), SIMD_WIDTH):
        store(out, start, load(weights, start) * scale)


@subroutine
def _gather(
    table: Any, kind: np.ndarray, ids: np.ndarray, fill: bool, rows: np.ndarray, out: np.ndarray
) -> None:
    view, needed = view_of(index_of(table)), table.state_start
    for position in range(-AHEAD, len(ids)):
        if position + AHEAD < len(ids):
            prefetch_front(view.rows, max(rows[np.uint64(position + AHEAD)], 0), needed)
        if position < 0:
            continue
        at = np.uint64(position)
        rows[at] = row = confirm(view, ids[at], rows[at])
        if row != ABSENT:
            _read_weights(view.rows[np.uint64(row)], kind, out[at])
        elif fill:
            draw(table, ids[at], out[at])
        else:
            clear(out[at])


@parallel_kernel
def pull(
    start: int,
    stop: int,
    tables: np.ndarray,
    offsets: np.ndarray,
    precision: int,
    kind: np.ndarray,
    ids: np.ndarray,
    training: bool,
    removals: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each id's row number to `rows` and its weights to `out`. No table changes.

    The numbers hold for as long as a table's count of `removals` is what it is now.
    """
    for number in range(*tables_within(offsets, start, stop)):
        table = table_in_turn(tables, number)
        if table.precision == precision:
            run = slice(max(offsets[number], start), min(offsets[number + 1], stop))
            removals[number] = index_of(table).removals
            guess_rows(index_of(table), ids[run], rows[run])
            _gather(table, kind, ids[run], training and not has_filter(table), rows[run], out[run])


@kernel
def find_unprepared(
    tables: np.ndarray, offsets: np.ndarray, rules: np.ndarray, unprepared: np.ndarray
) -> int:
    """List the tables that lack the room for a push, or the optimizer state. Return how many."""
    count = 0
    for number in range(len(tables)):
        table, incoming = table_in_turn(tables, number), offsets[number + 1] - offsets[number]
        ready = index_of(table).size + incoming <= index_of(table).room
        ready &= table.marks_at == 0 or table.marks_room == index_of(table).room
        ready &= table.history_start < index_of(table).stride and can_count(table, incoming)
        for segment in range(len(rules)):
            ready &= rules[segment] == ANY_RULE or rules[segment] == table.rules[segment]
        if not ready:
            unprepared[count] = number
            count += 1
    return count


@subroutine
def _admit(
    table: Any,
    kind: np.ndarray,
    ids: np.ndarray,
    counts: np.ndarray,
    missed: np.ndarray,
    first_values: np.ndarray,
    drawn: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Find, or make, the rows that are ABSENT so far."""
    index = index_of(table)
    for position in range(-AHEAD, len(ids)):
        view = view_of(index)
        if position + AHEAD < len(ids) and rows[position + AHEAD] == ABSENT:
            prefetch_id(view, ids[position + AHEAD])
            prefetch_count(table, ids[position + AHEAD])
        if position < 0 or rows[position] != ABSENT:
            continue
        id_ = ids[position]
        rows[position] = get(view, id_)
        # An id that the pull found, and that is gone now, was evicted meanwhile: its gradient is dropped.
        if rows[position] != ABSENT or not missed[position] or counts[position] <= 0:
            continue
        if not admits(table, id_, counts[position]):
            table.refused += 1
            continue
        table.admitted += 1
        rows[position] = append(index, id_)
        row = view.rows[rows[position]]
        begin_history(row, place_of(table))
        if table.marks_at:  # now, in case its update never comes
            marks_of(table)[rows[position]] = CHANGED
        if len(first_values) == 0:
            draw(table, id_, drawn)
        copy(
            first_values[position] if len(first_values) else drawn,
            field(row, ID_BYTES, len(drawn), kind.dtype),
        )


@parallel_kernel
def begin_push(
    first: int,
    last: int,
    tables: np.ndarray,
    offsets: np.ndarray,
    precision: int,
    kind: np.ndarray,
    ids: np.ndarray,
    counts: np.ndarray,
    missed: np.ndarray,
    first_values: np.ndarray,
    scratch: np.ndarray,
    removals: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Count, admit and insert, and write each id's row number to `rows`.

    `removals` and `rows` are as the pull left them, or else `removals` is negative. `first_values` may be
    empty. `scratch` has a row of weights for each table.
    """
    for number in range(first, last):
        table, run = table_in_turn(tables, number), slice(offsets[number], offsets[number + 1])
        if table.precision != precision:
            continue
        table.step += 1
        index, own_rows, unknown = index_of(table), rows[run], 0
        if removals[number] != index.removals:
            find_rows(index, ids[run], own_rows)
        for position in range(len(own_rows)):
            unknown += own_rows[np.uint64(position)] == ABSENT
        if unknown:
            grow_for(index, unknown)
            _admit(
                table, kind, ids[run], counts[run], missed[run], first_values[run], scratch[first], own_rows
            )


@kernel
def forget_counts(address: int, ids: np.ndarray) -> None:
    for position in range(len(ids)):
        forget_count(table_at(address), ids[position])
