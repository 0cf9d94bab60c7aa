"""Packed rows, each of which begins with its 64-bit id, and the cuckoo hash map that finds them by it.

A bucket is one cache line: eight tags, then eight row numbers. A tag is 32 bits of the id's hash, and is
never zero, so zeroed memory is an empty bucket. The id is stored only in its row. Ids may share a tag, so a
slot is a guess until the row confirms it.

The tag alone names an id's two buckets, so the map grows and makes room without reading a row. A search
asks for both at once, since to read the second only after a miss is no faster.

The map grows by linear hashing. `used` buckets exist, with `span / 2 <= used < span` for a power of two
`span`. A hash names bucket `hash % span` or, where that does not exist yet, the one `span / 2` below it.
A new bucket therefore takes slots from exactly one old bucket, and cannot overflow.

Invariants, which the tests check:
  - each of the rows `0 .. size` has exactly one slot, in one of its two buckets;
  - every bucket from `used` on is empty, and every row from `size` on is zeros;
  - `size <= MAX_LOAD * SLOTS * used`.
"""

from typing import Any, NamedTuple

import numpy as np

from monolith_torch.kernels.compiler import accessor, inlined, kernel, subroutine
from monolith_torch.kernels.hashing.mixing import GOLDEN, mix
from monolith_torch.kernels.intrinsics.bucket import SLOTS, slot_with
from monolith_torch.kernels.intrinsics.memory import AHEAD, array_at, field, prefetch, prefetch_row
from monolith_torch.kernels.intrinsics.simd import clear, copy

MAX_LOAD = 0.8
MAX_ROWS = 2**31
SEGMENT = 32  # buckets added at a time
ABSENT = -1
ID_BYTES = 8
_FREE = 0
_SLOT_BITS, _MAX_MOVES = 3, 4
_RUN = 512  # ids whose buckets stay in the cache between a search and an insert

_FIELDS = (
    "buckets_at",
    "bucket_room",
    "used",
    "span",
    "salt",
    "rows_at",
    "room",  # rows reserved
    "stride",  # the bytes of a row, a multiple of 4
    "size",
    "removals",  # so far. While this stands still, so does every row.
)
HEADER = np.dtype([(name, np.int64) for name in _FIELDS])


class View(NamedTuple):
    """A header's values in registers. It is stale once the map has grown."""

    buckets: np.ndarray
    rows: np.ndarray
    used: int
    span: int
    salt: int


@accessor
def rows_of(header: Any) -> np.ndarray:
    return array_at(header.rows_at, (header.room, header.stride), np.uint8)


@inlined
def view_of(header: Any) -> View:
    buckets = array_at(header.buckets_at, (header.bucket_room, 2 * SLOTS), np.uint32)
    return View(buckets, rows_of(header), header.used, header.span, header.salt)


@inlined
def id_at(rows: np.ndarray, row: int) -> int:
    return field(rows[np.uint64(row)], 0, 1, np.int64)[0]


@inlined
def _tag(view: View, id_: int) -> Any:
    return max(np.int64(mix(id_ ^ view.salt) >> np.uint64(32)), 1)


@inlined
def _bucket(view: View, hashed: int) -> int:
    bucket = hashed & (view.span - 1)
    return bucket if bucket < view.used else bucket - (view.span >> 1)


@inlined
def _homes(view: View, tag: int) -> tuple[int, int]:
    return _bucket(view, np.int64(tag)), _bucket(view, np.int64(np.uint64(tag) * GOLDEN >> np.uint64(32)))


@inlined
def _slot(view: View, bucket: int, tag: int) -> int:
    return slot_with(view.buckets[np.uint64(bucket)], tag)


@inlined
def _row_in(view: View, bucket: int, slot: int) -> Any:
    """ABSENT for the slot SLOTS."""
    return np.int64(view.buckets[np.uint64(bucket), np.uint64(SLOTS + (slot & SLOTS - 1))]) | -(
        slot >> _SLOT_BITS
    )


@inlined
def prefetch_id(view: View, id_: int) -> None:
    for bucket in _homes(view, _tag(view, id_)):
        prefetch(view.buckets, bucket)


@subroutine
def guess_rows(header: Any, ids: np.ndarray, rows: np.ndarray) -> None:
    """Write the row of a slot with each id's tag, or ABSENT. The caller must `confirm` it."""
    view = view_of(header)
    for position in range(len(ids)):  # alone, this is vector code
        rows[np.uint64(position)] = _tag(view, ids[np.uint64(position)])
    for position in range(-2 * AHEAD, len(ids)):
        if position + 2 * AHEAD < len(ids):
            first, second = _homes(view, rows[np.uint64(position + 2 * AHEAD)])
            prefetch(view.buckets, first)
            prefetch(view.buckets, second)
        if position >= 0:
            tag = rows[np.uint64(position)]
            first, second = _homes(view, tag)
            rows[np.uint64(position)] = max(
                _row_in(view, first, _slot(view, first, tag)), _row_in(view, second, _slot(view, second, tag))
            )


@subroutine
def _locate(view: View, id_: int) -> tuple[int, int]:
    """The bucket and the slot of an id. The slot is SLOTS if it has none."""
    tag = _tag(view, id_)
    for bucket in _homes(view, tag):
        for slot in range(_slot(view, bucket, tag), SLOTS):
            if view.buckets[bucket, slot] == tag and id_at(view.rows, _row_in(view, bucket, slot)) == id_:
                return bucket, slot
    return 0, SLOTS


@inlined
def get(view: View, id_: int) -> int:
    """The row of an id, or ABSENT."""
    bucket, slot = _locate(view, id_)
    return _row_in(view, bucket, slot)


@inlined
def confirm(view: View, id_: int, guess: int) -> int:
    """As `get`, given what `guess_rows` said."""
    return guess if guess == ABSENT or id_at(view.rows, guess) == id_ else get(view, id_)


@subroutine
def find_rows(header: Any, ids: np.ndarray, rows: np.ndarray) -> None:
    guess_rows(header, ids, rows)
    view = view_of(header)
    for position in range(-AHEAD, len(ids)):
        if position + AHEAD < len(ids):
            prefetch(view.rows, max(rows[np.uint64(position + AHEAD)], 0))
        if position >= 0:
            rows[position] = confirm(view, ids[position], rows[position])


@inlined
def _move(view: View, source: int, slot: int, target: int) -> None:
    free = _slot(view, target, _FREE)
    view.buckets[target, free] = view.buckets[source, slot]
    view.buckets[target, SLOTS + free] = view.buckets[source, SLOTS + slot]
    view.buckets[source, slot] = _FREE


@inlined
def _slot_on(path: int, move: int) -> int:
    """A path is a number whose digits, in base SLOTS, are the slots to vacate."""
    return (path >> (_SLOT_BITS * move)) & (SLOTS - 1)


@subroutine
def _follow(view: View, bucket: int, path: int, moves: int) -> int:
    """The bucket that `moves` displacements along `path` lead to. Nothing is moved."""
    for move in range(moves):
        first, second = _homes(view, view.buckets[bucket, _slot_on(path, move)])
        bucket = second if first == bucket else first
    return bucket


@subroutine
def _find_path(view: View, tag: int) -> tuple[int, int, int]:
    """The (bucket, path, moves) of a shortest way to a free slot. Being shortest, it repeats no bucket."""
    for slot in range(SLOTS):
        prefetch(view.buckets, _follow(view, _bucket(view, tag), slot, 1))
    for moves in range(1, _MAX_MOVES + 1):
        for start in _homes(view, tag):
            for path in range(1 << (_SLOT_BITS * moves)):
                if _slot(view, _follow(view, start, path, moves), _FREE) < SLOTS:
                    return start, path, moves
    return ABSENT, 0, 0


@subroutine
def _move_along(view: View, start: int, path: int, moves: int) -> None:
    """Free a slot of `start`. The last one moves first, so that every id is in the map throughout."""
    for move in range(moves - 1, -1, -1):
        _move(
            view, _follow(view, start, path, move), _slot_on(path, move), _follow(view, start, path, move + 1)
        )


@subroutine
def _add_segment(header: Any) -> None:
    if header.used + SEGMENT > header.bucket_room:
        raise MemoryError("the cuckoo map has outgrown the memory reserved for it")
    first_new, half = header.used, header.span >> 1
    header.used += SEGMENT
    view = view_of(header)
    for new in range(first_new, view.used):
        old, source, target = new - half, view.buckets[new - half], view.buckets[new]
        for slot in range(SLOTS):
            first, second = _homes(view, source[slot])
            # The slot keeps its place in the bucket, so copying needs no search and no branch.
            leaves = -np.int64((first != old) & (second != old))
            target[slot], target[SLOTS + slot] = source[slot] & leaves, source[SLOTS + slot]
            source[slot] &= ~leaves
    if header.used == header.span:
        header.span *= 2


@inlined
def grow_for(header: Any, extra: int) -> None:
    """Add segments until `extra` more ids fit within MAX_LOAD."""
    while header.size + extra > MAX_LOAD * SLOTS * header.used:
        _add_segment(header)


@subroutine
def append(header: Any, id_: int) -> int:
    """Give a new id the next row, which is zeros but for it. The map may grow: take a new view afterwards."""
    while True:
        view = view_of(header)
        tag = _tag(view, id_)
        first, second = _homes(view, tag)
        # About the emptier of the two: even buckets make a displacement, and its cache misses, rarer.
        bucket = first + (second - first) * (_slot(view, second, _FREE) < _slot(view, first, _FREE))
        if _slot(view, bucket, _FREE) == SLOTS:
            bucket, path, moves = _find_path(view, tag)
            if bucket == ABSENT:
                _add_segment(header)
                continue
            _move_along(view, bucket, path, moves)
        slot, row = _slot(view, bucket, _FREE), header.size
        view.buckets[bucket, slot], view.buckets[bucket, SLOTS + slot] = tag, row
        field(view.rows[row], 0, 1, np.int64)[0] = id_
        header.size += 1
        return row


@kernel
def find(headers: np.ndarray, ids: np.ndarray, rows: np.ndarray) -> None:
    """Write each id's row number, or ABSENT, to `rows`."""
    find_rows(headers[0], ids, rows)


@kernel
def find_values(headers: np.ndarray, ids: np.ndarray, values: np.ndarray) -> None:
    """The same, with the int64 that follows each id in place of its row's number."""
    rows = rows_of(headers[0])
    for start in range(0, len(ids), _RUN):
        run = values[start : start + _RUN]
        find_rows(headers[0], ids[start : start + _RUN], run)
        for position in range(len(run)):
            if run[position] != ABSENT:
                run[position] = field(rows[run[position]], ID_BYTES, 1, np.int64)[0]


@kernel
def claim(headers: np.ndarray, ids: np.ndarray, rows: np.ndarray) -> None:
    """Write each id's row number to `rows`, and append those that have none."""
    header = headers[0]
    size_before = header.size
    for start in range(0, len(ids), _RUN):
        run_ids, run_rows = ids[start : start + _RUN], rows[start : start + _RUN]
        # Ids go faster into a map with room. Bet on no more new ones than have come so far.
        grow_for(header, min(header.size - size_before, len(ids) - start))
        find_rows(header, run_ids, run_rows)
        for position in range(len(run_ids)):
            if run_rows[position] == ABSENT:
                grow_for(header, 1)
                row = get(view_of(header), run_ids[position])  # it may have come earlier in this run
                run_rows[position] = row if row != ABSENT else append(header, run_ids[position])


@kernel
def remove(headers: np.ndarray, ids: np.ndarray, gaps: np.ndarray) -> None:
    """Remove the rows of those ids that have one. The last row fills each gap, so rows stay packed.

    `gaps` gets the row that each id had when its turn came, or ABSENT.
    """
    header = headers[0]
    view, words = view_of(header), header.stride // 4
    guess_rows(header, ids, gaps)
    for position in range(len(ids)):
        if position + AHEAD < len(ids):
            prefetch_id(view, ids[position + AHEAD])
            prefetch_row(view.rows, max(gaps[position + AHEAD], 0))
            prefetch_id(view, id_at(view.rows, max(header.size - AHEAD, 0)))
        bucket, slot = _locate(view, ids[position])
        gaps[position] = gap = _row_in(view, bucket, slot)
        if gap == ABSENT:
            continue
        header.size, header.removals = header.size - 1, header.removals + 1
        last_bucket, last_slot = _locate(view, id_at(view.rows, header.size))
        view.buckets[last_bucket, SLOTS + last_slot] = gap
        view.buckets[bucket, slot] = _FREE
        last = field(view.rows[header.size], 0, words, np.float32)
        copy(last, field(view.rows[gap], 0, words, np.float32))
        clear(last)
