"""Multi-gate mixture of experts (Ma et al., 2018)."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import nn

from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.models.base import Model, WeightLayout
from monolith_torch.models.layers import mlp, output_axis
from monolith_torch.models.table_options import TableOptions


class MMoE(Model):
    """Multi-gate mixture of experts (Ma et al., 2018), for several labels.

    Each label mixes the experts' outputs with its own gate and passes the result to its own tower. Labels
    that conflict can therefore use different experts, whereas in `MultiTower` they share all lower layers.

    Args:
        features: The features and labels to train on, usually `data.features`.
        dim: The embedding dimension of each id feature.
        experts: The number of expert MLPs.
        hidden: The layer sizes of each expert.
        tower: The hidden layer sizes of each label's tower.
        table: Options for the embedding tables. They are those of `TableConfig`, as described in `Model`.

    Raises:
        InputError: The features have no label, or a layer size or a table option is invalid.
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
            raise InputError(f"experts must be a whole number, at least 1, not {experts!r}")
        width = self.input_width
        self.experts = nn.ModuleList(mlp(width, hidden) for _ in range(experts))
        self.gates = nn.ModuleList(nn.Linear(width, experts, bias=False) for _ in self.tasks)
        self.towers = nn.ModuleList(mlp([width, *hidden][-1], tower, task.width) for task in self.tasks)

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
