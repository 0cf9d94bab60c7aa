"""How often each id without a row has occurred: a hash table of packed fingerprints, with linear probing.

An entry is, from its lowest bit: a key of 36 bits, an age of 2, a mark of change, and as many bits of count
as the threshold needs. A count of zero is a tombstone, which an incremental snapshot passes on. Where an
entry lies decides nothing.
"""

from typing import Any

import numpy as np

from monolith_torch.kernels.compiler import accessor, inlined, kernel, subroutine
from monolith_torch.kernels.hashing.mixing import combine, mix, to_unit
from monolith_torch.kernels.hashing.routing import SHARD_SALT
from monolith_torch.kernels.intrinsics.memory import AHEAD, array_at, prefetch

# A key is the hash that picks an id's shard, modulo this. Every number up to 28 divides it, and 32, 48 and
# 64, so for those numbers of shards the key alone says where its id lives.
KEYS = 2**6 * 3**3 * 5 * 7 * 11 * 13 * 17 * 19 * 23
AGE_SHIFT, COUNT_SHIFT = 36, 39
AGES = 4
KEY_MASK, AGE_MASK = (1 << AGE_SHIFT) - 1, AGES - 1 << AGE_SHIFT
MAX_THRESHOLD = 2**24
_CHANGED = 1 << 38

_FIELDS = (
    "slots_at",
    "slots",
    "width",  # of a slot, in bits
    "mask",  # of an entry's bits
    "salt",
    "room",  # how many slots may be used
    "used",  # by counts and tombstones
    "size",  # counts
    "young",  # counts of age zero
    "generation",  # how many counts may be of one age
)
HEADER = np.dtype([(name, np.int64) for name in _FIELDS])


@inlined
def key_of(id_: int) -> np.int64:
    return np.int64(combine(SHARD_SALT, id_) % np.uint64(KEYS)) + 1  # an empty slot is zero


@accessor
def _word(counts: Any, slot: int) -> np.ndarray:
    """The eight bytes that hold a slot."""
    return array_at(counts.slots_at + (slot * counts.width >> 3), 1, np.int64)


@inlined
def _read(counts: Any, slot: int) -> int:
    return _word(counts, slot)[0] >> (slot * counts.width & 7) & counts.mask


@inlined
def _write(counts: Any, slot: int, entry: int) -> None:
    word, shift = _word(counts, slot), slot * counts.width & 7
    word[0] = word[0] & ~(counts.mask << shift) | entry << shift


@inlined
def _home(counts: Any, key: int) -> int:
    return min(int(to_unit(mix(key ^ counts.salt)) * counts.slots), counts.slots - 1)


@inlined
def _is_young(entry: int) -> bool:
    return entry >> COUNT_SHIFT > 0 and entry & AGE_MASK == 0


@inlined
def prefetch_key(counts: Any, key: int) -> None:
    word = _word(counts, _home(counts, key))
    prefetch(word, 0)
    prefetch(word, 8)


@inlined
def slot_of(counts: Any, key: int) -> int:
    """The slot that has this key, or the empty one that would."""
    slot = _home(counts, key)
    while True:
        found = _read(counts, slot) & KEY_MASK
        if found == key or found == 0:
            return slot
        slot = slot + 1 if slot + 1 < counts.slots else 0


@inlined
def count_at(counts: Any, slot: int) -> int:
    return _read(counts, slot) >> COUNT_SHIFT


@subroutine
def _put(counts: Any, slot: int, entry: int) -> None:
    old = _read(counts, slot)
    if old != 0 or (entry >> COUNT_SHIFT > 0 and counts.used < counts.room):
        counts.used += old == 0
        counts.size += int(entry >> COUNT_SHIFT > 0) - int(old >> COUNT_SHIFT > 0)
        counts.young += int(_is_young(entry)) - int(_is_young(old))
        _write(counts, slot, entry)


@inlined
def set_count(counts: Any, slot: int, key: int, count: int) -> None:
    """Set a count, and make it young. Only a step with more ids than a generation can find that full."""
    if count == 0 or counts.young < counts.generation or _is_young(_read(counts, slot)):
        _put(counts, slot, count << COUNT_SHIFT | _CHANGED | key)


@inlined
def is_due_to_age(counts: Any, incoming: int) -> bool:
    return counts.young > 0 and counts.young + incoming > counts.generation


@inlined
def is_ready(counts: Any, incoming: int) -> bool:
    """Whether a step of `incoming` ids can be counted as the table is."""
    has_room = counts.used + min(incoming, counts.generation) <= counts.room
    return has_room and not is_due_to_age(counts, incoming)


@kernel
def needs(header: np.ndarray, incoming: int) -> tuple[bool, bool]:
    """Whether the table must be rebuilt before a step of `incoming` ids, and whether aged."""
    return not is_ready(header[0], incoming), is_due_to_age(header[0], incoming)


@kernel
def move(source: np.ndarray, target: np.ndarray, ageing: int) -> None:
    """Copy the counts that are not too old. With one salt, both tables are walked from front to back."""
    old, new = source[0], target[0]
    for slot in range(old.slots):
        entry = _read(old, slot)
        if entry >> COUNT_SHIFT > 0 and ((entry & AGE_MASK) >> AGE_SHIFT) + ageing < AGES:
            _put(new, slot_of(new, entry & KEY_MASK), entry + (ageing << AGE_SHIFT))


@kernel
def insert(header: np.ndarray, entries: np.ndarray, highest: int) -> None:
    """Take in what `export` gave. No count goes above `highest`."""
    counts = header[0]
    for position in range(len(entries)):
        prefetch_key(counts, entries[min(position + AHEAD, len(entries) - 1)] & KEY_MASK)
        entry = entries[position]
        count = min(max(entry >> COUNT_SHIFT, 0), highest)
        _put(counts, slot_of(counts, entry & KEY_MASK), count << COUNT_SHIFT | entry & (AGE_MASK | KEY_MASK))


@kernel
def export(header: np.ndarray, whole: bool, unmark: bool, out: np.ndarray) -> int:
    """Write all counts to `out`, or the changed ones and the new tombstones. Return how many."""
    counts, size = header[0], 0
    for slot in range(counts.slots):
        entry = _read(counts, slot)
        if entry >> COUNT_SHIFT > 0 if whole else entry & _CHANGED != 0:
            out[size] = entry & ~_CHANGED
            size += 1
        if unmark and entry & _CHANGED:
            _write(counts, slot, entry & ~_CHANGED)
    return size
