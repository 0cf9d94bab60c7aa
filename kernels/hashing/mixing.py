"""Hashes of 64-bit integers. First values, admission and crosses depend on them, so they never change."""

import numpy as np

from monolith_torch.kernels.compiler import inlined

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@inlined
def mix(value: int) -> np.uint64:
    """SplitMix64's finalizer: a bijection in which every bit of the input moves every bit of the output."""
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inlined
def combine(first: int, second: int) -> np.uint64:
    """One hash of an ordered pair."""
    return mix(mix(np.uint64(first) + GOLDEN) ^ np.uint64(second))


@inlined
def to_unit(bits: np.uint64) -> float:
    """A hash as a number in [0, 1)."""
    return float(np.int64(bits >> np.uint64(11))) * 2.0**-53
