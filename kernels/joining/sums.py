"""Exact sums, by Shewchuk's method of partial sums that do not overlap."""

import numpy as np

from monolith_torch.kernels.compiler import inlined, kernel


@inlined
def _add(a: float, b: float) -> tuple[float, float]:
    """The rounded sum, and what it lacks."""
    total = a + b
    return total, (a - (total - b) if abs(a) < abs(b) else b - (total - a))


@inlined
def _rounded(partials: np.ndarray, count: int) -> float:
    total = lost = 0.0
    while count and not lost:
        count -= 1
        total, lost = _add(total, partials[count])
    # What seemed a tie is none if the smaller partials lean the same way.
    if count and lost and (lost < 0) == (partials[count - 1] < 0) and (total + 2 * lost) - total == 2 * lost:
        return total + 2 * lost
    return total


@kernel
def exact_sums(values: np.ndarray, bounds: np.ndarray, sums: np.ndarray) -> None:
    """`math.fsum` of each `values[bounds[i] : bounds[i + 1]]`, which must be finite. Overwrites `values`."""
    for group in range(len(sums)):
        partials, count = values[bounds[group] : bounds[group + 1]], 0
        for place in range(len(partials)):
            value, kept = partials[place], 0
            for earlier in range(count):
                value, lost = _add(value, partials[earlier])
                partials[kept] = lost
                kept += lost != 0
            partials[kept], count = value, kept + (value != 0)
        sums[group] = _rounded(partials, count)
