"""A cuckoo hash map from any 64-bit key to a number that is not negative.

A bucket is one cache line: four keys, then four values. A value is stored plus one, so that zeroed memory
is an empty bucket and no key has to be reserved to mean "empty".

The map grows by linear hashing. `used` buckets exist, with `span / 2 <= used < span` for a power of two
`span`. A hash names bucket `hash % span` or, where that does not exist yet, the one `span / 2` below it.
A new bucket therefore takes keys from exactly one old bucket, and cannot overflow.

Invariants, which the tests check:
  - a key sits in exactly one slot, in one of its two buckets;
  - an empty slot has value 0, and every bucket from `used` on is empty;
  - `size <= MAX_LOAD * SLOTS * used`.
"""

from typing import Any, NamedTuple

import numpy as np

from monolith_torch.kernels.compiler import inlined, kernel, subroutine
from monolith_torch.kernels.hashing.mixing import mix
from monolith_torch.kernels.intrinsics.bucket import SLOTS, first_empty, value_beside
from monolith_torch.kernels.intrinsics.memory import AHEAD, array_at, prefetch

MAX_LOAD = 0.7
SEGMENT = 64  # buckets added at a time
ABSENT = -1
_MAX_MOVES = 4
_RUN = 1024  # keys inserted between checks of the load

HEADER = np.dtype([(name, np.int64) for name in ("buckets_at", "room", "used", "span", "size", "salt")])


class View(NamedTuple):
    """A header's values in registers. It is stale once the map has grown."""

    buckets: np.ndarray
    used: int
    span: int
    salt: int


@inlined
def view_of(header: Any) -> View:
    buckets = array_at(header.buckets_at, (header.room, 2 * SLOTS), np.int64)
    return View(buckets, header.used, header.span, header.salt)


@inlined
def _bucket(view: View, hashed: int) -> int:
    bucket = hashed & (view.span - 1)
    return bucket if bucket < view.used else bucket - (view.span >> 1)


@inlined
def homes(view: View, key: int) -> tuple[int, int]:
    """The two buckets in which `key` may sit. The two hash functions are the halves of one mixed word."""
    hashed = mix(key ^ view.salt)
    return _bucket(view, np.int64(hashed)), _bucket(view, np.int64(hashed >> np.uint64(32)))


@inlined
def prefetch_ahead(view: View, keys: np.ndarray, position: int) -> None:
    """Ask for the buckets of the key that a loop from `-AHEAD` will reach `AHEAD` turns from now."""
    if position + AHEAD < len(keys):
        first, second = homes(view, keys[position + AHEAD])
        prefetch(view.buckets, first)
        prefetch(view.buckets, second)


@inlined
def get(view: View, key: int) -> int:
    """The value of `key`, or ABSENT."""
    first, second = homes(view, key)
    one, other = view.buckets[np.uint64(first)], view.buckets[np.uint64(second)]
    return (value_beside(one, key) | value_beside(other, key)) - 1


@inlined
def replace(view: View, key: int, value: int) -> None:
    """Give a key that is present another value. ABSENT empties its slot."""
    first, second = homes(view, key)
    bucket = view.buckets[np.uint64(first + (second - first) * (value_beside(view.buckets[first], key) == 0))]
    for slot in range(SLOTS):
        stored = bucket[SLOTS + slot]
        bucket[SLOTS + slot] += (value + 1 - stored) * ((bucket[slot] == key) & (stored != 0))


@inlined
def _free_slot(view: View, bucket: int) -> int:
    """A free slot, or SLOTS."""
    return first_empty(view.buckets[np.uint64(bucket)])


@inlined
def _move(view: View, source: int, slot: int, target: int) -> None:
    free = _free_slot(view, target)
    view.buckets[target, free] = view.buckets[source, slot]
    view.buckets[target, SLOTS + free] = view.buckets[source, SLOTS + slot]
    view.buckets[source, SLOTS + slot] = 0


@inlined
def _slot_on(path: int, move: int) -> int:
    """A path is a number whose digits, in base SLOTS, are the slots to vacate."""
    return (path >> (2 * move)) & (SLOTS - 1)


@subroutine
def _follow(view: View, bucket: int, path: int, moves: int) -> int:
    """The bucket that `moves` displacements along `path` lead to. Nothing is moved."""
    for move in range(moves):
        first, second = homes(view, view.buckets[bucket, _slot_on(path, move)])
        bucket = second if first == bucket else first
    return bucket


@subroutine
def _find_path(view: View, key: int) -> tuple[int, int, int]:
    """The (bucket, path, moves) of a shortest way to a free slot. Being shortest, it repeats no bucket."""
    for start in homes(view, key):
        for slot in range(SLOTS):
            prefetch(view.buckets, _follow(view, start, slot, 1))
    for moves in range(1, _MAX_MOVES + 1):
        for path in range(1 << (2 * moves)):
            for start in homes(view, key):
                if _free_slot(view, _follow(view, start, path, moves)) < SLOTS:
                    return start, path, moves
    return ABSENT, 0, 0


@subroutine
def _move_along(view: View, start: int, path: int, moves: int) -> None:
    """Free a slot of `start`. The last key moves first, so that every key is in the map throughout."""
    for move in range(moves - 1, -1, -1):
        _move(
            view, _follow(view, start, path, move), _slot_on(path, move), _follow(view, start, path, move + 1)
        )


@subroutine
def _add_segment(header: Any) -> None:
    if header.used + SEGMENT > header.room:
        raise MemoryError("the cuckoo map has outgrown the memory reserved for it")
    first_new, half = header.used, header.span >> 1
    header.used += SEGMENT
    view = view_of(header)
    for new in range(first_new, view.used):
        old = new - half
        for slot in range(SLOTS):
            first, second = homes(view, view.buckets[old, slot])
            # The slot keeps its place in the bucket, so copying needs no search and no branch.
            leaves = -np.int64((first != old) & (second != old))
            view.buckets[new, slot] = view.buckets[old, slot]
            view.buckets[new, SLOTS + slot] = view.buckets[old, SLOTS + slot] & leaves
            view.buckets[old, SLOTS + slot] &= ~leaves
    if header.used == header.span:
        header.span *= 2


@inlined
def grow_for(header: Any, extra: int) -> None:
    """Add segments until `extra` more keys fit within MAX_LOAD."""
    while header.size + extra > MAX_LOAD * SLOTS * header.used:
        _add_segment(header)


@subroutine
def add(header: Any, key: int, value: int) -> None:
    """Add a key that is not present. The map may grow, so take a new view afterwards."""
    while True:
        view = view_of(header)
        first, second = homes(view, key)
        # The emptier of the two: even buckets make a displacement, and its cache misses, rarer.
        bucket = first + (second - first) * (_free_slot(view, second) < _free_slot(view, first))
        if _free_slot(view, bucket) == SLOTS:
            bucket, path, moves = _find_path(view, key)
            if bucket == ABSENT:
                _add_segment(header)
                continue
            _move_along(view, bucket, path, moves)
        slot = _free_slot(view, bucket)
        view.buckets[bucket, slot] = key
        view.buckets[bucket, SLOTS + slot] = value + 1
        header.size += 1
        return


@subroutine
def get_many(header: Any, keys: np.ndarray, values: np.ndarray) -> None:
    view = view_of(header)
    for position in range(-AHEAD, len(keys)):
        prefetch_ahead(view, keys, position)
        if position >= 0:
            values[position] = get(view, keys[position])


@kernel
def find(headers: np.ndarray, keys: np.ndarray, values: np.ndarray) -> None:
    """Write each key's value, or ABSENT, to `values`."""
    get_many(headers[0], keys, values)


@kernel
def insert(headers: np.ndarray, keys: np.ndarray, values: np.ndarray) -> None:
    """Set each key's value. Of repeated keys the last wins."""
    header = headers[0]
    size_before = header.size
    for position in range(-AHEAD, len(keys)):
        if position % _RUN == 0:
            # Keys go faster into a map with room. Bet on no more new ones than have come so far.
            grow_for(header, min(max(_RUN, header.size - size_before), len(keys) - position))
        view = view_of(header)
        prefetch_ahead(view, keys, position)
        if position < 0:
            continue
        if get(view, keys[position]) == ABSENT:
            add(header, keys[position], values[position])
        else:
            replace(view, keys[position], values[position])


@kernel
def erase(headers: np.ndarray, keys: np.ndarray) -> None:
    """Remove those of the keys that are present."""
    header = headers[0]
    view = view_of(header)
    for position in range(-AHEAD, len(keys)):
        prefetch_ahead(view, keys, position)
        if position >= 0 and get(view, keys[position]) != ABSENT:
            replace(view, keys[position], ABSENT)
            header.size -= 1
