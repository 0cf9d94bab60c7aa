"""Scales numeric features of any magnitude to about mean 0 and standard deviation 1."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from monolith_torch.kernels.dense.standardize import (
    EPSILON,
    FENCE,
    FEW,
    LEAST_MEMORY,
    MOST_DEVIATIONS,
    MOST_MEMORY,
    SLACK,
    rescale,
    take_in,
)
from monolith_torch.models.fast.tensors import suit_kernels


class Standardize(nn.Module):
    """Compresses long tails with `asinh`, and then scales by a running mean and variance.

    The running statistics cover about the latest quarter of training, and work with a batch of one. Outliers
    are clipped to a fence before they count, so bad values, scattered or in a burst, do not change the scale
    of the others. The fence is placed around the nonzero values, or every value of a mostly missing column
    would be an outlier.

    `parts` are the sizes of the features. Each entry of a vector feature is also divided by the fourth root
    of its size: at full scale, hundreds of entries dominate the ids, and under the square root they are
    learned slowly.

    `asinh` is taken in float64. In float32 its last bit differs between libraries and processors, and a
    feature that hardly varies would magnify that bit up to a million times.
    """

    count: torch.Tensor
    mean: torch.Tensor
    variance: torch.Tensor
    nonzero: torch.Tensor  # the fraction, mean and variance of the nonzero values
    shrinkage: torch.Tensor | None

    def __init__(self, size: int, parts: Sequence[int] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(size, dtype=torch.int64))  # a warm start may add columns
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("nonzero", torch.zeros(3, size))
        shrinkage = torch.tensor([part**-0.25 for part in parts for _ in range(part)])
        self.register_buffer("shrinkage", shrinkage if 0 < len(parts) < size else None, persistent=False)

    def forward(self, numbers: torch.Tensor) -> torch.Tensor:
        if not numbers.numel():
            return numbers
        learns = self.training and torch.is_grad_enabled()
        fits = numbers.shape[1:] == self.mean.shape and not numbers.requires_grad
        scaled = (self._fused if fits and suit_kernels(numbers, self.mean) else self._plain)(numbers, learns)
        return scaled if self.shrinkage is None else scaled * self.shrinkage

    def _plain(self, numbers: torch.Tensor, learns: bool) -> torch.Tensor:
        numbers = numbers.double().asinh().to(numbers.dtype)
        if learns:
            self._take_in(numbers.detach())
        scaled = (numbers - self.mean) * (self.variance + EPSILON).rsqrt()
        return scaled.clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS)

    def _fused(self, numbers: torch.Tensor, learns: bool) -> torch.Tensor:
        values = np.arcsinh(numbers.numpy(), np.empty(numbers.shape, np.float32), dtype=np.float64)
        mean, variance = self.mean.numpy(), self.variance.numpy()
        if learns:
            scratch = np.empty((5, len(mean)), np.float32)
            take_in(values, self.count.numpy(), self.nonzero.numpy(), mean, variance, scratch)
        rescale(values, mean, variance)
        return torch.from_numpy(values)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if (count := state_dict.get(f"{prefix}count")) is not None and not count.ndim:
            state_dict[f"{prefix}count"] = count.expand_as(self.count)  # format 1 has one for all columns
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _take_in(self, numbers: torch.Tensor) -> None:
        share, mean, variance = self.nonzero
        reach = torch.where(share * self.count < FEW, torch.inf, FENCE * variance.sqrt() + SLACK)
        self.count += len(numbers)
        memory = torch.minimum(self.count, (self.count // 4).clamp(LEAST_MEMORY, MOST_MEMORY))
        rate = (len(numbers) / memory).clamp(max=1).to(share.dtype)

        present = (numbers != 0).to(numbers.dtype)
        own_share, weights = present.mean(dim=0), present / present.sum(dim=0).clamp(min=1)
        fenced = numbers.clamp(mean - reach, mean + reach)
        own_mean = (fenced * weights).sum(dim=0)
        own_variance = ((fenced - own_mean).square() * weights).sum(dim=0)

        share.lerp_(own_share, rate)
        rate = (rate * own_share / share).nan_to_num()
        variance.lerp_(own_variance + (1 - rate) * (own_mean - mean).square(), rate)
        mean.lerp_(own_mean, rate)
        self.mean.copy_(share * mean)
        self.variance.copy_(share * (variance + (1 - share) * mean.square()))
