"""The distinct ids of each table in a batch, in order of first appearance."""

import numpy as np

from monolith_torch.kernels.compiler import kernel
from monolith_torch.kernels.hashing.mixing import mix
from monolith_torch.kernels.intrinsics.memory import AHEAD, prefetch
from monolith_torch.kernels.intrinsics.openmp import parallel_kernel


@parallel_kernel
def find_distinct(
    first: int,
    last: int,
    offsets: np.ndarray,
    ids: np.ndarray,
    salt: int,
    scratch: np.ndarray,
    distinct: np.ndarray,
    counts: np.ndarray,
    sizes: np.ndarray,
    inverse: np.ndarray,
) -> None:
    """Write table `t`'s `sizes[t]` distinct ids, and their counts, from `offsets[t]` on.

    `inverse` gets each id's place among its table's distinct ids. `scratch` has 8 slots for each id; a
    range of tables uses the front of its own part for all of them, which keeps it in the cache.
    """
    own_scratch = scratch[8 * offsets[first] :]
    for number in range(first, last):
        run = slice(offsets[number], offsets[number + 1])
        own_ids, own_distinct, own_counts, own_inverse = ids[run], distinct[run], counts[run], inverse[run]
        sizes[number] = 0
        if len(own_ids) == 0:
            continue
        span = 4
        while span < 4 * len(own_ids):
            span *= 2
        slots, mask = own_scratch[:span], np.uint64(span - 1)
        slots[:] = 0  # a slot holds a place plus one
        size, end = 0, np.uint64(len(own_ids) - 1)
        for position in range(np.uint64(len(own_ids))):  # alone, this is vector code
            own_inverse[position] = mix(own_ids[position] ^ salt) & mask
        for position in range(np.uint64(len(own_ids))):
            id_ = own_ids[position]
            prefetch(slots, own_inverse[min(position + np.uint64(AHEAD), end)])
            # The id is written to the next free place on trial. An empty slot is read as pointing there,
            # so a new id and a repeated one take the same path, and no branch guesses between them.
            own_distinct[size], own_counts[size] = id_, 0
            slot = np.uint64(own_inverse[position])
            while True:
                stored = np.int64(slots[slot])
                place = np.uint64(stored - 1 + ((size + 1) & -np.int64(stored == 0)))
                if own_distinct[place] == id_:
                    break
                slot = (slot + np.uint64(1)) & mask
            slots[slot] = place + np.uint64(1)
            own_counts[place] += 1
            own_inverse[position] = place
            size += stored == 0
        sizes[number] = size


@kernel
def close_gaps(
    offsets: np.ndarray,
    sizes: np.ndarray,
    distinct: np.ndarray,
    counts: np.ndarray,
    packed_offsets: np.ndarray,
) -> None:
    """Move each table's distinct ids and counts up against those of the table before."""
    packed_offsets[0] = 0
    for number in range(len(sizes)):
        source, target = np.uint64(offsets[number]), np.uint64(packed_offsets[number])
        if source != target:
            for place in range(np.uint64(sizes[number])):
                distinct[target + place], counts[target + place] = (
                    distinct[source + place],
                    counts[source + place],
                )
        packed_offsets[number + 1] = packed_offsets[number] + sizes[number]
