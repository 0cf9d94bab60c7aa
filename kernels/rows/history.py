"""When a row was last seen, and its usage: the step of its last update, above a count of occurrences.

A row holds its usage, and then `time_bytes` of time:
  0  in a table where nothing expires;
  4  where nothing reads the count, whose bits then hold the low end of the time;
  8  where both are needed.
"""

from typing import Any, NamedTuple

import numpy as np

from monolith_torch.kernels.compiler import inlined, kernel
from monolith_torch.kernels.cuckoo import rows_of
from monolith_torch.kernels.intrinsics.memory import AHEAD, field, prefetch
from monolith_torch.kernels.layout import NO_CLOCK, index_of, table_at

COUNT_BITS = 24
MAX_COUNT = 2**COUNT_BITS - 1  # where it stops
MAX_TIME = 2 ** (31 + COUNT_BITS) - 1  # a million years
SEEN, USAGE = range(2)
FRESH, STALE, UNDATED = range(3)


class Place(NamedTuple):
    """A header's values in registers."""

    start: int
    time_bytes: int


@inlined
def place_of(table: Any) -> Place:
    return Place(table.history_start, table.time_bytes)


@inlined
def _read(row: np.ndarray, place: Place) -> tuple[int, int]:
    usage = field(row, place.start, 1, np.int64)[0]
    if place.time_bytes == 0:
        return NO_CLOCK, usage
    if place.time_bytes == 8:
        return field(row, place.start + 8, 1, np.int64)[0], usage
    seen = np.int64(field(row, place.start + 8, 1, np.int32)[0]) << COUNT_BITS | usage & MAX_COUNT
    return NO_CLOCK if seen < -MAX_TIME else seen, usage & ~MAX_COUNT


@inlined
def _write(row: np.ndarray, place: Place, seen: int, usage: int) -> None:
    if place.time_bytes == 8:
        field(row, place.start + 8, 1, np.int64)[0] = seen
    elif place.time_bytes == 4:
        seen = min(max(seen, -MAX_TIME - 1), MAX_TIME)
        field(row, place.start + 8, 1, np.int32)[0] = seen >> COUNT_BITS
        usage = usage & ~MAX_COUNT | seen & MAX_COUNT
    field(row, place.start, 1, np.int64)[0] = usage


@inlined
def begin_history(row: np.ndarray, place: Place) -> None:
    _write(row, place, NO_CLOCK, 0)


@inlined
def note_use(row: np.ndarray, place: Place, step: int, count: int, clock: int) -> None:
    seen, usage = _read(row, place)
    _write(row, place, max(seen, clock), step << COUNT_BITS | min((usage & MAX_COUNT) + count, MAX_COUNT))


@kernel
def read_histories(rows: np.ndarray, start: int, time_bytes: int, histories: np.ndarray) -> None:
    for number in range(len(rows)):
        histories[number, SEEN], histories[number, USAGE] = _read(rows[number], Place(start, time_bytes))


@kernel
def write_histories(address: int, numbers: np.ndarray, histories: np.ndarray) -> None:
    table = table_at(address)
    rows, place = rows_of(index_of(table)), place_of(table)
    for position in range(len(numbers)):
        _write(rows[numbers[position]], place, histories[position, SEEN], histories[position, USAGE])


@kernel
def begin_histories(address: int, first: int) -> None:
    table = table_at(address)
    rows, place = rows_of(index_of(table)), place_of(table)
    for number in range(first, index_of(table).size):
        begin_history(rows[number], place)


@kernel
def note_assignments(address: int, numbers: np.ndarray, clocks: np.ndarray) -> None:
    """A use of these rows that is no occurrence."""
    table = table_at(address)
    rows, place = rows_of(index_of(table)), place_of(table)
    for position in range(len(numbers)):
        note_use(rows[numbers[position]], place, table.step, 0, clocks[position])


@kernel
def judge_ages(address: int, oldest: int, ages: np.ndarray) -> None:
    """A row is STALE if it was last seen before `oldest`."""
    table = table_at(address)
    rows, place = rows_of(index_of(table)), place_of(table)
    for number in range(len(ages)):
        prefetch(rows, number + AHEAD, place.start)
        seen = _read(rows[number], place)[SEEN]
        ages[number] = UNDATED if seen == NO_CLOCK else STALE if seen < oldest else FRESH


@kernel
def date(address: int, numbers: np.ndarray, clock: int) -> None:
    table = table_at(address)
    rows, place = rows_of(index_of(table)), place_of(table)
    for position in range(len(numbers)):
        row = rows[numbers[position]]
        _write(row, place, clock, _read(row, place)[USAGE])
