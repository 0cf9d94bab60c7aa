"""The arithmetic of `models/standardize.py`, on [rows, columns], in three passes."""

import math

import numpy as np

from monolith_torch.kernels.compiler import inlined, kernel
from monolith_torch.kernels.intrinsics.simd import (
    SIMD_WIDTH,
    differs,
    load,
    maximum,
    minimum,
    splat,
    sqrt,
    store,
)

MOST_DEVIATIONS, EPSILON = 10.0, 1e-12
# A value counts for no more than this many deviations, and the slack lets a constant column begin to move.
FENCE, SLACK = 5.0, 0.02
FEW = 31.5  # values, which are too few to tell an outlier by. No count is that, so rounding cannot decide.
LEAST_MEMORY, MOST_MEMORY = 1 << 10, 1 << 20


@inlined
def _measure(values: np.ndarray, scratch: np.ndarray) -> None:
    """From each column's fences: how many values are not 0, and their mean and variance."""
    for start in range(0, values.shape[1], SIMD_WIDTH):
        low, high, present, mean = load(scratch[0], start), load(scratch[1], start), splat(0.0), splat(0.0)
        for row in range(len(values)):
            value = load(values[row], start)
            counted = differs(value, 0.0)
            present = present + counted
            # As a running mean, so that a constant column has just that mean, and no variance.
            mean = mean + (minimum(high, maximum(low, value)) - mean) * (counted / maximum(present, 1.0))
        squares = splat(0.0)
        for row in range(len(values)):
            value = load(values[row], start)
            deviation = minimum(high, maximum(low, value)) - mean
            squares = squares + deviation * deviation * differs(value, 0.0)
        store(scratch[2], start, present)
        store(scratch[3], start, mean)
        store(scratch[4], start, squares / maximum(present, 1.0))


@kernel
def take_in(
    values: np.ndarray,
    count: np.ndarray,
    nonzero: np.ndarray,
    means: np.ndarray,
    variances: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Move the running figures by a batch. `scratch` is [5, columns]."""
    rows, columns = values.shape
    for column in range(columns):
        share, mean, variance = nonzero[0, column], nonzero[1, column], nonzero[2, column]
        reach = math.inf if share * count[column] < FEW else FENCE * math.sqrt(variance) + SLACK
        scratch[0, column], scratch[1, column] = mean - reach, mean + reach
    _measure(values, scratch)
    for column in range(columns):
        own_share, gap = scratch[2, column] / rows, np.float64(scratch[3, column]) - nonzero[1, column]
        count[column] += rows
        rate = min(rows / min(count[column], min(max(count[column] // 4, LEAST_MEMORY), MOST_MEMORY)), 1.0)
        share = nonzero[0, column] * (1 - rate) + own_share * rate
        rate = rate * own_share / share if share else 0.0
        variance = (nonzero[2, column] + rate * gap**2) * (1 - rate) + scratch[4, column] * rate
        mean = nonzero[1, column] + rate * gap
        nonzero[0, column], nonzero[1, column], nonzero[2, column] = share, mean, variance
        means[column], variances[column] = share * mean, share * (variance + (1 - share) * mean**2)


@kernel
def rescale(values: np.ndarray, means: np.ndarray, variances: np.ndarray) -> None:
    for start in range(0, values.shape[1], SIMD_WIDTH):
        mean, factor = load(means, start), 1.0 / sqrt(load(variances, start) + EPSILON)
        for row in range(len(values)):
            scaled = (load(values[row], start) - mean) * factor
            store(values[row], start, minimum(MOST_DEVIATIONS, maximum(-MOST_DEVIATIONS, scaled)))
