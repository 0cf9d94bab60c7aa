"""One model for several labels, such as click and purchase."""

from collections.abc import Sequence

import torch
from torch import nn

from monolith_torch.features import Features
from monolith_torch.models.base import Model, WeightLayout
from monolith_torch.models.layers import mlp, output_axis
from monolith_torch.models.table_options import TableOptions


class MultiTower(Model):
    """A shared-bottom model for several labels: shared embeddings and layers, then a tower for each label.

    Args:
        features: The features and labels to train on, usually `data.features`.
        dim: The embedding dimension of each id feature.
        hidden: The sizes of the layers that all labels share.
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
        hidden: Sequence[int] = (64,),
        tower: Sequence[int] = (32,),
        table: TableOptions = None,
    ) -> None:
        super().__init__(features, dim, table=table)
        width = self.input_width
        self.shared = mlp(width, hidden)
        self.towers = nn.ModuleList(mlp([width, *hidden][-1], tower, task.width) for task in self.tasks)

    def forward_dense(self, vectors: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        shared = self.shared(torch.cat([vectors, numbers], dim=1))
        return torch.cat([tower(shared) for tower in self.towers], dim=1)

    def weight_layout(self) -> WeightLayout:
        shared = output_axis(self.shared, self.input_layout)
        return {
            "shared": (None, self.input_layout),
            "towers": self.tasks.names,
            **{f"towers.{place}": (None, shared) for place in range(len(self.towers))},
        }
