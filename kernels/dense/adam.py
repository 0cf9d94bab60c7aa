"""Adam on dense weights, as `torch.optim.Adam` does it, for all tensors in one call."""

import math

import numpy as np

from monolith_torch.kernels.compiler import kernel
from monolith_torch.kernels.intrinsics.memory import array_at
from monolith_torch.kernels.intrinsics.simd import SIMD_WIDTH, load, sqrt, store


@kernel
def adam(tensors: np.ndarray, lr: float, beta1: float, beta2: float, eps: float) -> None:
    """Each row of `tensors` has a size, and the addresses of weights, gradient, means, squares and step."""
    for own in range(len(tensors)):
        size = tensors[own, 0]
        weights, slopes = (
            array_at(tensors[own, 1], size, np.float32),
            array_at(tensors[own, 2], size, np.float32),
        )
        means, squares = (
            array_at(tensors[own, 3], size, np.float32),
            array_at(tensors[own, 4], size, np.float32),
        )
        step = array_at(tensors[own, 5], 1, np.float32)
        step[0] += 1
        rate, correction = lr / (1 - beta1 ** float(step[0])), 1 / math.sqrt(1 - beta2 ** float(step[0]))
        for start in range(0, size, SIMD_WIDTH):
            slope = load(slopes, start)
            mean = load(means, start) * beta1 + slope * (1 - beta1)
            square = load(squares, start) * beta2 + slope * slope * (1 - beta2)
            store(means, start, mean)
            store(squares, start, square)
            store(weights, start, load(weights, start) - mean / (sqrt(square) * correction + eps) * rate)
