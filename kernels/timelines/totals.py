"""Timelines of a statistic. An entry sums one event or several neighbours, and is known when all of them are.

`FIRST` and `TIME` are when they began and ended. `EXAMPLES` and `TOTAL` are weighted, and have halved `decay`
times a second up to `TIME`. `EVENTS` is their plain number.
"""

import numpy as np

from monolith_torch.kernels.compiler import inlined, kernel, subroutine
from monolith_torch.kernels.timelines.order import KNOWN, TIME, copy_entry, first_pending, first_unknown

FIRST, EVENTS, EXAMPLES, TOTAL, WIDTH = 2, 3, 4, 5, 6
MOST_SETTLED, MOST_PENDING = 8, 56


@inlined
def _left(decay: float, seconds: float) -> float:
    return 1.0 if decay == 0 or seconds <= 0 else np.exp2(-decay * seconds)


@subroutine
def _add(source: np.ndarray, row: int, target: np.ndarray, at: int, decay: float, sign: float) -> None:
    ahead = source[row, TIME] - target[at, TIME]
    own, other = _left(decay, ahead), sign * _left(decay, -ahead)
    for column in (KNOWN, TIME):
        target[at, column] = max(target[at, column], source[row, column])
    target[at, EVENTS] += sign * source[row, EVENTS]
    for column in (EXAMPLES, TOTAL):
        target[at, column] = own * target[at, column] + other * source[row, column]
    if sign > 0:
        target[at, FIRST] = min(target[at, FIRST], source[row, FIRST])


@kernel
def unite(
    old_offsets: np.ndarray,
    old: np.ndarray,
    new_offsets: np.ndarray,
    new: np.ndarray,
    decay: float,
    sums: np.ndarray,
    offsets: np.ndarray,
    entries: np.ndarray,
) -> None:
    """The new entries, and what the old ones add wherever they have more events up to then.

    Sums cannot be told apart as events can, and in this way none counts twice. `sums` is two spare entries.
    """
    at = offsets[0] = 0
    for key in range(len(offsets) - 1):
        other, last, end = new_offsets[key], new_offsets[key + 1], old_offsets[key + 1]
        for side in range(2):
            sums[side, :] = 0
            sums[side, KNOWN], sums[side, TIME], sums[side, FIRST] = -np.inf, -np.inf, np.inf
        for row in range(old_offsets[key], end):
            _add(old, row, sums, 0, decay, 1.0)
            while other < last and new[other, KNOWN] <= old[row, KNOWN]:
                copy_entry(new, other, entries, at)
                _add(new, other, sums, 1, decay, 1.0)
                other, at = other + 1, at + 1
            if sums[0, EVENTS] > sums[1, EVENTS]:
                copy_entry(sums, 0, entries, at)
                _add(sums, 1, entries, at, decay, -1.0)
                copy_entry(sums, 0, sums, 1)
                at += 1
            sums[0, FIRST] = np.inf
        for row in range(other, last):
            copy_entry(new, row, entries, at)
            at += 1
        offsets[key + 1] = at


@subroutine
def _last_return(entries: np.ndarray, begin: int, end: int, lifetime: float) -> int:
    """Where the key last came back after it had expired, or else `begin`."""
    if lifetime < np.inf:
        first = np.inf
        for row in range(end - 1, begin, -1):
            first = min(first, entries[row, FIRST])
            if first - entries[row - 1, TIME] > lifetime:
                return row
    return begin


@kernel
def read(
    offsets: np.ndarray,
    entries: np.ndarray,
    keys: np.ndarray,
    times: np.ndarray,
    decay: float,
    lifetime: float,
    running: np.ndarray,
    figures: np.ndarray,
) -> None:
    """For each key and time: the examples and the total before it, and the seconds since the last, or -1."""
    for key in range(len(offsets) - 1):
        end = offsets[key + 1]
        while end > offsets[key]:
            begin = _last_return(entries, offsets[key], end, lifetime)
            for row in range(begin, end):
                copy_entry(entries, row, running, row)
                if row > begin:
                    _add(running, row - 1, running, row, decay, 1.0)
            end = begin
    for row in range(len(keys)):
        begin = offsets[keys[row]]
        last = first_unknown(entries, begin, offsets[keys[row] + 1], times[row]) - 1
        figures[row, 0], figures[row, 1], figures[row, 2] = 0, 0, -1
        if last >= begin:
            since = times[row] - running[last, TIME]
            if since <= lifetime or since == np.inf:
                left = _left(decay, since)
                figures[row, 0], figures[row, 1] = left * running[last, EXAMPLES], left * running[last, TOTAL]
                figures[row, 2] = since


@subroutine
def _thin(
    entries: np.ndarray, begin: int, end: int, is_pending: bool, decay: float, kept: np.ndarray, at: int
) -> int:
    """Pending entries stay evenly spread, since each will be read. Others thin out with age."""
    start, most = at, MOST_PENDING if is_pending else MOST_SETTLED
    for row in range(begin, end):
        if at > start and kept[at - 1, KNOWN] == entries[row, KNOWN]:
            _add(entries, row, kept, at - 1, decay, 1.0)
            continue
        copy_entry(entries, row, kept, at)
        at += 1
        if at - start > most:
            best, least = start, np.inf
            for first in range(start, at - 1):
                cost = kept[first + 1, TIME] - kept[first, FIRST]
                if not is_pending:
                    cost /= entries[end - 1, KNOWN] - kept[first + 1, KNOWN]
                if cost < least:
                    best, least = first, cost
            _add(kept, best + 1, kept, best, decay, 1.0)
            at -= 1
            for later in range(best + 1, at):
                copy_entry(kept, later + 1, kept, later)
    return at


@kernel
def thin(
    offsets: np.ndarray,
    entries: np.ndarray,
    decay: float,
    lifetime: float,
    cut: float,
    latest: float,
    lateness: float,
    kept_offsets: np.ndarray,
    kept: np.ndarray,
) -> None:
    """Sum neighbours until few entries are left, but none from before `cut` with a later one."""
    at = kept_offsets[0] = 0
    for key in range(len(offsets) - 1):
        end = offsets[key + 1]
        # An event with a wrong date in the future is no return.
        begin = _last_return(
            entries, offsets[key], first_unknown(entries, offsets[key], end, latest), lifetime
        )
        middle = first_unknown(entries, begin, end, cut)
        for first, last in ((begin, middle), (middle, end)):
            pending = first_pending(entries, first, last, latest, lateness)
            at = _thin(entries, first, pending, False, decay, kept, at)
            at = _thin(entries, pending, last, True, decay, kept, at)
        kept_offsets[key + 1] = at
