"""Timelines of a history. Each entry is an event, whose fields are 64-bit words."""

import numpy as np

from monolith_torch.kernels.compiler import inlined, kernel, subroutine
from monolith_torch.kernels.intrinsics.memory import prefetch_row
from monolith_torch.kernels.timelines.order import KNOWN, TIME, copy_entry, first_pending, first_unknown

MISSING = np.iinfo(np.int64).min
SPARE = 16  # older events than the history needs, for an example that comes late
MOST_PENDING = 1024
_OLDEST = 2.0**25  # about a year, in seconds
_AHEAD = 2  # spans


@inlined
def _is_same(left: np.ndarray, row: int, right: np.ndarray, other: int) -> bool:
    for column in range(left.shape[1]):
        if np.float64(left[row, column]).view(np.int64) != np.float64(right[other, column]).view(np.int64):
            return False
    return True


@subroutine
def _is_repeated(old: np.ndarray, begin: int, row: int, new: np.ndarray, first: int, last: int) -> bool:
    """Whether `new` has this event at least as often as `old` has it so far."""
    known, count = old[row, KNOWN], 0
    for earlier in range(first_unknown(old, begin, row, known), row + 1):
        count += _is_same(old, earlier, old, row)
    for other in range(first_unknown(new, first, last, np.nextafter(known, np.inf)) - 1, first - 1, -1):
        count -= _is_same(old, row, new, other)
        if count == 0:
            return True
    return False


@kernel
def unite(
    old_offsets: np.ndarray,
    old: np.ndarray,
    new_offsets: np.ndarray,
    new: np.ndarray,
    offsets: np.ndarray,
    entries: np.ndarray,
) -> None:
    """As `interleave`, but an event that both have counts once."""
    at = offsets[0] = 0
    for key in range(len(offsets) - 1):
        other, last = new_offsets[key], new_offsets[key + 1]
        for row in range(old_offsets[key], old_offsets[key + 1]):
            while other < last and new[other, KNOWN] < old[row, KNOWN]:
                copy_entry(new, other, entries, at)
                other, at = other + 1, at + 1
            is_tied = other < last and new[other, KNOWN] == old[row, KNOWN]
            if not (is_tied and _is_repeated(old, old_offsets[key], row, new, other, last)):
                copy_entry(old, row, entries, at)
                at += 1
        for row in range(other, last):
            copy_entry(new, row, entries, at)
            at += 1
        offsets[key + 1] = at


@kernel
def retract(offsets: np.ndarray, entries: np.ndarray, kept_offsets: np.ndarray, kept: np.ndarray) -> None:
    """An entry with a minus before its time is no event, and takes its twin away."""
    at = kept_offsets[0] = 0
    for key in range(len(offsets) - 1):
        begin, end = at, at
        for row in range(offsets[key], offsets[key + 1]):
            if not np.signbit(entries[row, TIME]):
                copy_entry(entries, row, kept, end)
                end += 1
        for row in range(offsets[key], offsets[key + 1]):
            if np.signbit(entries[row, TIME]):
                copy_entry(entries, row, kept, end)
                kept[end, TIME] *= -1
                for twin in range(first_unknown(kept, begin, end, kept[end, KNOWN]), end):
                    if kept[twin, KNOWN] != kept[end, KNOWN]:
                        break
                    if _is_same(kept, twin, kept, end):
                        kept[twin, TIME] = np.nan
                        break
        for row in range(begin, end):
            if not np.isnan(kept[row, TIME]):
                copy_entry(kept, row, kept, at)
                at += 1
        kept_offsets[key + 1] = at


@kernel
def find_spans(
    offsets: np.ndarray,
    entries: np.ndarray,
    keys: np.ndarray,
    times: np.ndarray,
    length: int,
    lifetime: float,
    spans: np.ndarray,
) -> None:
    """Where the last `length` events of each key before each time begin and end. Expiry cuts them off."""
    for row in range(len(keys)):
        begin = offsets[keys[row]]
        stop = first_unknown(entries, begin, offsets[keys[row] + 1], times[row])
        start = max(begin, stop - length)
        if lifetime < np.inf:
            first, after = stop, times[row]
            while first > start and after - entries[first - 1, TIME] <= lifetime:
                first -= 1
                after = min(after, entries[first, TIME])
            start = first
        spans[row, 0], spans[row, 1] = start, stop


@subroutine
def _trim(
    entries: np.ndarray, begin: int, end: int, length: int, pending: int, kept: np.ndarray, at: int
) -> int:
    # Of too many, the oldest are the next that training needs, and the newest are what serving needs.
    middle = min(end, pending + MOST_PENDING)
    for first, last in ((max(begin, pending - length - SPARE), middle), (max(middle, end - length), end)):
        for row in range(first, last):
            copy_entry(entries, row, kept, at)
            at += 1
    return at


@kernel
def trim(
    offsets: np.ndarray,
    entries: np.ndarray,
    length: int,
    cut: float,
    latest: float,
    lateness: float,
    kept_offsets: np.ndarray,
    kept: np.ndarray,
) -> None:
    """Keep what later examples can need, of the events before `cut` and of the others."""
    at = kept_offsets[0] = 0
    for key in range(len(offsets) - 1):
        begin, end = offsets[key], offsets[key + 1]
        middle = first_unknown(entries, begin, end, cut)
        for first, last in ((begin, middle), (middle, end)):
            pending = first_pending(entries, first, last, latest, lateness)
            at = _trim(entries, first, last, length, pending, kept, at)
        kept_offsets[key + 1] = at


@kernel
def gather(
    words: np.ndarray,
    spans: np.ndarray,
    times: np.ndarray,
    shifts: np.ndarray,
    ids: np.ndarray,
    missing: np.ndarray,
) -> None:
    """The events of all spans as `ids`, [words from `TIME` on, events], each less its last `shifts` bits.

    A time becomes `floor(log2(1 + seconds since))`. `missing` counts each word's missing values.
    """
    at, missing[:] = 0, 0
    for row in range(len(spans)):
        ahead = min(row + _AHEAD, len(spans) - 1)
        for event in range(spans[ahead, 0], spans[ahead, 1], max(8 // words.shape[1], 1)):
            prefetch_row(words, event)
        own = words[spans[row, 0] : spans[row, 1]]
        into, count = ids[0, at:], 0
        for event in range(np.uint64(len(own))):
            age = times[row] - np.int64(own[event, TIME]).view(np.float64)
            exponent = np.float64(min(max(age, 0.0), _OLDEST) + 1).view(np.int64) >> 52
            into[event] = MISSING if age != age else exponent - 1023
            count += age != age
        missing[0] += count
        for field in range(1, len(ids)):
            into, count, column, shift = ids[field, at:], 0, np.uint64(TIME + field), shifts[field]
            for event in range(np.uint64(len(own))):
                word = own[event, column]
                into[event] = word if word == MISSING else word >> shift
                count += word == MISSING
            missing[field] += count
        at += len(own)


@kernel
def find_windows(
    spans: np.ndarray, order: np.ndarray, may_cut: bool, windows: np.ndarray, owners: np.ndarray
) -> int:
    """Cover the last event of each span with few of the spans, and say in `owners` which covers each.

    `order` has the spans that are not empty, by falling ends. Unless it `may_cut` them, a window covers
    only spans that begin where it does. Returns the number of windows.
    """
    count = 0
    for row in order:
        start, stop = spans[row, 0], spans[row, 1]
        if count == 0 or not (windows[count - 1, 0] == start or (may_cut and windows[count - 1, 0] < stop)):
            windows[count, 0], windows[count, 1] = start, stop
            count += 1
        owners[row] = count - 1
    return count
