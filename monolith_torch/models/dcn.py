"""DCN-V2 (Wang et al., 2021), in its parallel form."""

from collections.abc import Sequence

import torch
from torch import nn

from monolith_torch.features import Features
from monolith_torch.models.base import Model
from monolith_torch.models.layers import perceptron
from monolith_torch.models.table_options import TableOptions


class DCNv2(Model):
    """Cross layers, each raising the order of interactions by one, beside a perceptron.

    A `rank` factors each cross layer's square matrix into two thin ones; None keeps it whole.
    """

    def __init__(
        self,
        features: Features,
        dim: int = 16,
        *,
        hidden: Sequence[int] = (64, 32),
        cross_layers: int = 2,
        rank: int | None = 32,
        table: TableOptions = None,
    ) -> None:
        super().__init__(features, dim, table=table)
        width = self.input_width
        self.crosses = nn.ModuleList(_square(width, rank) for _ in range(cross_layers))
        self.deep = perceptron(width, hidden)
        self.output = nn.Linear(width + [width, *hidden][-1], self.tasks.width)

    def forward_dense(self, vectors: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        crossed = inputs = torch.cat([vectors, numbers], dim=1)
        for cross in self.crosses:
            crossed = torch.addcmul(crossed, inputs, cross(crossed))
        return self.output(torch.cat([crossed, self.deep(inputs)], dim=1))


def _square(width: int, rank: int | None) -> nn.Module:
    if rank is None or 2 * rank >= width:
        return nn.Linear(width, width)
    return nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
