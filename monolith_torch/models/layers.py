"""The dense parts that several models use."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from monolith_torch.errors import InputError

_FEW_FEATURES = 6


def perceptron(inputs: int, hidden: Sequence[int], outputs: int | None = None) -> nn.Sequential:
    """Linear layers with a ReLU after each hidden one, and then a plain one of size `outputs`."""
    if not isinstance(hidden, Sequence) or not all(isinstance(size, int) and size > 0 for size in hidden):
        raise InputError(f"hidden layers are a list of sizes, such as [64, 32], not {hidden!r}")
    sizes = [inputs, *hidden]
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers, *([] if outputs is None else [nn.Linear(sizes[-1], outputs)]))


class Scale(nn.Module):
    """Shrinks a sum that grows with the number of features to the size that it has with a few.

    The row optimizers move each weight by about the same amount, whether its feature matters or not. So a sum
    of first-order weights grows as the root of that number, and one over pairs as its square.
    """

    factor: torch.Tensor

    def __init__(self, features: int, power: float) -> None:
        super().__init__()
        self.register_buffer("factor", torch.tensor(min(1.0, _FEW_FEATURES / features) ** power))

    def forward(self, summed: torch.Tensor) -> torch.Tensor:
        return summed * self.factor


class FirstOrder(nn.Module):
    """A bias, the first-order weights of `tables` id features, and a weight for each number."""

    def __init__(self, tables: int, numbers: int, labels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(numbers, labels))
        self.bias = nn.Parameter(torch.zeros(labels))
        self.scale = Scale(tables, 0.5)

    def forward(self, id_weights: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        """[batch, tables, labels] and [batch, numbers] give [batch, labels]."""
        return self.scale(id_weights.sum(dim=1)) + torch.addmm(self.bias, numbers, self.weight)
