"""DeepFM (Guo et al., 2017), the model of the Monolith paper's experiments."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import nn

from monolith_torch.features import Features
from monolith_torch.features.batch import Batch
from monolith_torch.models.base import DAMPED_ADAGRAD, Model, WeightLayout
from monolith_torch.models.fast.factorization import factorized
from monolith_torch.models.layers import MLP, FirstOrder, Gains, Projection, Scale, mlp
from monolith_torch.models.table_options import TableOptions


class DeepFM(Model):
    """DeepFM (Guo et al., 2017): a factorization machine and an MLP that share their embeddings.

    Args:
        features: The features and labels to train on, usually `data.features`.
        dim: The embedding dimension of each id feature.
        hidden: The sizes of the MLP's hidden layers.
        table: Options for the embedding tables. They are those of `TableConfig`, as described in `Model`.

    Raises:
        InputError: The features have no label, or a layer size or a table option is invalid.
    """

    optimizer_defaults: ClassVar = {"rows": DAMPED_ADAGRAD, "dense": {"name": "adam", "lr": 0.003}}

    def __init__(
        self,
        features: Features,
        dim: int = 16,
        *,
        hidden: Sequence[int] = (64, 32),
        table: TableOptions = None,
    ) -> None:
        super().__init__(features, dim, linear=True, table=table)
        numbers, labels = features.number_width, self.tasks.width
        self.first_order = FirstOrder(self.table_count, numbers, labels)
        self.pair_scale = Scale(self.vector_count, 2)
        self.deep = mlp(self.input_width, hidden, labels)
        self.projection = Projection(self.vector_dims, dim)
        self.gains = Gains(self.tables)

    def forward(self, batch: Batch) -> torch.Tensor:
        if type(self.deep) is not MLP or type(next(iter(self.deep), None)) is not nn.Linear:
            return super().forward(batch)  # a custom first layer may modify the kernel's saved input
        kind = self.deep.input_type(len(batch))
        passed_by = self.projection, self.gains, self.pair_scale
        if fused := factorized(self, DeepFM, batch, passed_by, self.pair_scale, kind):
            return fused[0] + self.deep(fused[1])
        return super().forward(batch)

    def forward_dense(
        self, vectors: torch.Tensor, numbers: torch.Tensor, linear: torch.Tensor
    ) -> torch.Tensor:
        deep = self.deep(torch.cat([vectors, numbers], dim=1))
        first_order = self.first_order(self.gains(linear), numbers)
        if not self.vector_count:  # ONNX Runtime mishandles an empty product
            return first_order + deep
        fields = self.gains(self.projection(vectors))
        flat = fields.flatten(1)
        # The sum of the dot products of all pairs, at a cost linear in the number of features.
        pairs = (fields.sum(dim=1).square().sum(dim=1) - torch.linalg.vecdot(flat, flat)) / 2
        return first_order + self.pair_scale(pairs)[:, None] + deep

    def weight_layout(self) -> WeightLayout:
        return {"deep": (self.output_layout, self.input_layout)}
