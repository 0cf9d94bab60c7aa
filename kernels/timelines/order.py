"""Putting entries in order. Key `k` has the rows `offsets[k] : offsets[k + 1]` of a float64 matrix.

An entry begins with when it became known, and when it happened. A key's entries rise by the former.
"""

import numpy as np

from monolith_torch.kernels.compiler import inlined, kernel, subroutine

KNOWN, TIME = 0, 1


@inlined
def copy_entry(source: np.ndarray, row: int, target: np.ndarray, at: int) -> None:
    for column in range(target.shape[1]):
        target[np.uint64(at), column] = source[np.uint64(row), column]


@inlined
def first_unknown(entries: np.ndarray, begin: int, end: int, time: float) -> int:
    """The end of the entries that were known strictly before `time`."""
    count = end - begin
    while count > 1:
        half = count >> 1
        begin += half * (entries[np.uint64(begin + half - 1), KNOWN] < time)
        count -= half
    return begin + (count > 0 and entries[np.uint64(begin), KNOWN] < time)


@subroutine
def first_pending(entries: np.ndarray, begin: int, end: int, latest: float, lateness: float) -> int:
    """Where the entries begin that an example from `lateness` before the newest of them may not yet see.

    One that is dated past `latest` has a wrong date.
    """
    newest = first_unknown(entries, begin, end, latest) - 1
    return begin if newest < begin else first_unknown(entries, begin, end, entries[newest, TIME] - lateness)


@subroutine
def _merge(
    left: np.ndarray,
    at: int,
    end: int,
    right: np.ndarray,
    other: int,
    last: int,
    into: np.ndarray,
    place: int,
) -> int:
    while at < end or other < last:
        if other == last or (at < end and left[at, KNOWN] <= right[other, KNOWN]):
            copy_entry(left, at, into, place)
            at += 1
        else:
            copy_entry(right, other, into, place)
            other += 1
        place += 1
    return place


@subroutine
def _sort(entries: np.ndarray, begin: int, end: int, scratch: np.ndarray) -> None:
    """A stable merge sort, which costs one pass if they are in order."""
    run = 1
    while run < end - begin:
        for first in range(begin, end - run, 2 * run):
            middle, last = first + run, min(first + 2 * run, end)
            if entries[middle - 1, KNOWN] > entries[middle, KNOWN]:
                for row in range(run):
                    copy_entry(entries, first + row, scratch, row)
                _merge(scratch, 0, run, entries, middle, last, entries, first)
        run *= 2


@kernel
def group(
    keys: np.ndarray, events: np.ndarray, offsets: np.ndarray, entries: np.ndarray, scratch: np.ndarray
) -> None:
    """`keys` number the key of each of the `events`. One that is never known is left out.

    `offsets` has a place to spare at its end.
    """
    offsets[:] = 0
    for row in range(len(keys)):
        offsets[keys[row] + 2] += events[row, KNOWN] < np.inf
    for key in range(2, len(offsets)):
        offsets[key] += offsets[key - 1]
    for row in range(len(keys)):
        if events[row, KNOWN] < np.inf:
            copy_entry(events, row, entries, offsets[keys[row] + 1])
            offsets[keys[row] + 1] += 1
    for key in range(len(offsets) - 2):
        _sort(entries, offsets[key], offsets[key + 1], scratch)


@kernel
def interleave(
    old_offsets: np.ndarray,
    old: np.ndarray,
    new_offsets: np.ndarray,
    new: np.ndarray,
    offsets: np.ndarray,
    entries: np.ndarray,
) -> None:
    """All entries of both. In a tie the old ones come first."""
    offsets[0] = 0
    for key in range(len(offsets) - 1):
        begin, end, first, last = (
            old_offsets[key],
            old_offsets[key + 1],
            new_offsets[key],
            new_offsets[key + 1],
        )
        offsets[key + 1] = _merge(old, begin, end, new, first, last, entries, offsets[key])
