"""Bringing numbers of any scale to about mean 0 and deviation 1."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

_MOST_DEVIATIONS = 10.0
# A value counts for no more than this many deviations, and the slack lets a constant column begin to move.
_FENCE, _SLACK = 5.0, 0.02
_FEW = 32  # values, which are too few to tell an outlier by
_LEAST_MEMORY, _MOST_MEMORY = 1 << 10, 1 << 20


class Standardize(nn.Module):
    """Draws long tails in by asinh, and then scales by a running mean and variance, also in a batch of one.

    These follow about the latest quarter of training, and an outlier counts only as far as a fence. So wrong
    values, scattered or in a burst, leave the scale of the others alone. The fence stands around the values
    that are not 0, or a column that is mostly missing would consist of outliers.

    `parts` are the sizes of the features. Each entry of a vector is then divided by the fourth root of its
    size: at full scale hundreds of them drown the ids, and under the square root they are learned slowly.
    """

    count: torch.Tensor
    mean: torch.Tensor
    variance: torch.Tensor
    nonzero: torch.Tensor  # their share, mean and variance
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
        numbers = numbers.asinh()
        if self.training and torch.is_grad_enabled():
            self._take_in(numbers.detach())
        scaled = (numbers - self.mean) * (self.variance + 1e-12).rsqrt()
        scaled = scaled.clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        return scaled if self.shrinkage is None else scaled * self.shrinkage

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if (count := state_dict.get(f"{prefix}count")) is not None and not count.ndim:
            state_dict[f"{prefix}count"] = count.expand_as(self.count)  # format 1 has one for all columns
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _take_in(self, numbers: torch.Tensor) -> None:
        share, mean, variance = self.nonzero
        reach = torch.where(share * self.count < _FEW, torch.inf, _FENCE * variance.sqrt() + _SLACK)
        self.count += len(numbers)
        memory = torch.minimum(self.count, (self.count // 4).clamp(_LEAST_MEMORY, _MOST_MEMORY))
        rate = (len(numbers) / memory).clamp(max=1)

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
