"""Ids made of other ids."""

import numpy as np

from monolith_torch.kernels.compiler import kernel
from monolith_torch.kernels.hashing.mixing import combine


@kernel
def cross(
    left: np.ndarray,
    left_offsets: np.ndarray,
    right: np.ndarray,
    right_offsets: np.ndarray,
    ids: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Hash every pair of a row's left and right ids. A row that `offsets` leaves empty is passed over."""
    for row in range(len(offsets) - 1):
        at = offsets[row]
        if offsets[row + 1] > at:
            for i in range(left_offsets[row], left_offsets[row + 1]):
                for j in range(right_offsets[row], right_offsets[row + 1]):
                    ids[at] = np.int64(combine(left[i], right[j]))
                    at += 1


@kernel
def fold(hashes: np.ndarray, ids: np.ndarray) -> None:
    """Replace each hash by the hash of itself and its id."""
    for i in range(len(hashes)):
        hashes[i] = np.int64(combine(hashes[i], ids[i]))
