"""Deterministic random draws and the check of a sampling rate, shared by data sets and the joiner."""

import numpy as np

from monolith_torch.errors import InputError


def check_rate(rate: float) -> None:
    if not 0 < rate <= 1:
        raise InputError(f"a negative rate is above 0 and at most 1, not {rate}")


def scramble(values: np.ndarray, seed: int) -> np.ndarray:
    """Hash each value to a pseudo-random int64. Under one seed, distinct values never collide."""
    from monolith_torch.kernels.hashing.crosses import fold

    hashes = np.full(len(values), seed % 2**64, np.uint64).view(np.int64)
    fold(hashes, np.array(values, np.int64))
    return hashes


def draws(values: np.ndarray, seed: int) -> np.ndarray:
    """As `scramble`, but uniform over the integers from 0 to 2^53."""
    return (scramble(values, seed).view(np.uint64) >> np.uint64(11)).view(np.int64)


def sample_mask(hashes: np.ndarray, rate: float, seed: int = 0) -> np.ndarray:
    """Select each item with probability `rate`. Only its hash and the seed decide, so a rerun agrees."""
    check_rate(rate)
    return draws(hashes, seed) < rate * 2.0**53
