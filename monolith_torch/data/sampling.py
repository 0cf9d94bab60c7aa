"""Which negative examples are kept, and when they leave. The joiner and data sets both decide here."""

import numpy as np

from monolith_torch.errors import InputError


def check_rate(rate: float) -> None:
    if not 0 < rate <= 1:
        raise InputError(f"a negative rate is above 0 and at most 1, not {rate}")


def check_emit(emit: str) -> None:
    if emit not in ("window", "early"):
        raise InputError(f"emit={emit} must be window or early")


def scramble(values: np.ndarray, seed: int) -> np.ndarray:
    """An int64 that looks random for each value. With one seed, distinct values give distinct results."""
    from monolith_torch.kernels.hashing.crosses import fold

    hashes = np.full(len(values), seed % 2**64, np.uint64).view(np.int64)
    fold(hashes, np.array(values, np.int64))
    return hashes


def draws(values: np.ndarray, seed: int) -> np.ndarray:
    """As `scramble`, from 0 to 2^53."""
    return (scramble(values, seed).view(np.uint64) >> np.uint64(11)).view(np.int64)


def keep_negatives(hashes: np.ndarray, rate: float, seed: int = 0) -> np.ndarray:
    """Keep each example with probability `rate`, by its hash alone, so that a replay decides the same."""
    check_rate(rate)
    return draws(hashes, seed) < rate * 2.0**53
