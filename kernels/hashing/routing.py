"""Which shard an id belongs to. Snapshots depend on it, so it never changes."""

import numpy as np

from monolith_torch.kernels.compiler import kernel
from monolith_torch.kernels.hashing.mixing import combine

SHARD_SALT = 0x5348415244  # keeps a shard's ids evenly spread under the tables' own hashes


@kernel
def hash_into(ids: np.ndarray, salt: int, count: int, out: np.ndarray) -> None:
    """Spread ids evenly over `0 .. count`, whatever their pattern."""
    for position in range(len(ids)):
        out[position] = combine(salt, ids[position]) % np.uint64(count)
