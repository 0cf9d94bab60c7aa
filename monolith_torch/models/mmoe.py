"""Multi-gate mixture of experts (Ma et al., 2018)."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import nn

from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.models.base import Model, WeightLayout
from monolith_torch.models.layers import output_axis, perceptron
from monolith_torch.models.table_options import TableOptions


class MMoE(Model):
    """`experts` perceptrons of `hidden` layers. Each task mixes them by a gate of its own, for its `tower`.

    Tasks that disagree can so lean on different experts, where `MultiTower` makes them share everything.
    """

    def __init__(
        self,
        features: Features,
        dim: int = 16,
        *,
        experts: int = 4,
        hidden: Sequence[int] = (64,),
        tower: Sequence[int] = (32,),
        table: TableOptions = None,
    ) -> None:
        super().__init__(features, dim, table=table)
        if not isinstance(experts, int) or experts < 1:
            raise InputError(f"experts is their number, at least 1, not {experts!r}")
        width = self.input_width
        self.experts = nn.ModuleList(perceptron(width, hidden) for _ in range(experts))
        self.gates = nn.ModuleList(nn.Linear(width, experts, bias=False) for _ in self.tasks)
        self.towers = nn.ModuleList(
            perceptron([width, *hidden][-1], tower, task.width) for task in self.tasks
        )

    def forward_dense(self, vectors: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        inputs = torch.cat([vectors, numbers], dim=1)
        opinions = torch.stack([expert(inputs) for expert in self.experts], dim=1)
        shares = torch.stack([gate(inputs) for gate in self.gates], dim=1).softmax(dim=2)
        mixtures = (shares @ opinions).unbind(1)
        return torch.cat([tower(mixed) for tower, mixed in zip(self.towers, mixtures, strict=True)], dim=1)

    def weight_layout(self) -> WeightLayout:
        inputs, names = self.input_layout, self.tasks.names
        read = {
            "experts": inputs,
            "gates": inputs,
            "towers": output_axis(cast(nn.Sequential, self.experts[0]), inputs),
        }
        layout = {f"{part}.{n}": (None, read[part]) for part in read for n in range(len(getattr(self, part)))}
        return {**layout, "gates": names, "towers": names}
