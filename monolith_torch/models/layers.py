"""The dense parts that several models use."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from monolith_torch.errors import InputError
from monolith_torch.features.batch import Batch
from monolith_torch.nn.sampling import sampling_weights

_MOST_DEVIATIONS = 10.0


def perceptron(inputs: int, hidden: Sequence[int], outputs: int | None = None) -> nn.Sequential:
    """Linear layers with a ReLU after each hidden one, and then a plain one of size `outputs`."""
    if not isinstance(hidden, Sequence) or not all(isinstance(size, int) and size > 0 for size in hidden):
        raise InputError(f"hidden layers are a list of sizes, such as [64, 32], not {hidden!r}")
    sizes = [inputs, *hidden]
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers, *([] if outputs is None else [nn.Linear(sizes[-1], outputs)]))


class FirstOrder(nn.Module):
    """A bias, the ids' first-order weights, and a weight for each number."""

    def __init__(self, numbers: int, labels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(numbers, labels))
        self.bias = nn.Parameter(torch.zeros(labels))

    def forward(self, id_weights: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        """[batch, features, labels] and [batch, numbers] give [batch, labels]."""
        return id_weights.sum(dim=1) + torch.addmm(self.bias, numbers, self.weight)


class BaseRate(nn.Module):
    """The log-odds of each label in the batches trained on before this one.

    A lone bias would need thousands of Adam's steps to reach a rare label's.
    """

    examples: torch.Tensor
    positives: torch.Tensor

    def __init__(self, labels: int) -> None:
        super().__init__()
        self.register_buffer("examples", torch.tensor(1.0, dtype=torch.float64))
        self.register_buffer("positives", torch.full([labels], 0.5, dtype=torch.float64))

    def forward(self, batch: Batch) -> torch.Tensor:
        log_odds = (self.positives / self.examples).logit().float()
        if self.training and torch.is_grad_enabled() and batch.labels is not None:
            self.examples += sampling_weights(batch).sum()
            self.positives += batch.labels.sum(dim=0)
        return log_odds


class Standardize(nn.Module):
    """Brings numbers of any scale to about mean 0 and deviation 1, by all that training has seen so far.

    Long tails are first drawn in by asinh. Unlike batch normalization it also works on a batch of one.
    """

    count: torch.Tensor
    mean: torch.Tensor
    variance: torch.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    def forward(self, numbers: torch.Tensor) -> torch.Tensor:
        if not numbers.numel():
            return numbers
        numbers = numbers.asinh()
        if self.training and torch.is_grad_enabled():
            self._take_in(numbers.detach())
        scaled = (numbers - self.mean) * (self.variance + 1e-12).rsqrt()
        return scaled.clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def _take_in(self, numbers: torch.Tensor) -> None:
        self.count += len(numbers)
        share = len(numbers) / self.count
        mean = numbers.mean(dim=0)
        variance = (numbers - mean).square().mean(dim=0) + (1 - share) * (mean - self.mean).square()
        self.variance.lerp_(variance, share)
        self.mean.lerp_(mean, share)
