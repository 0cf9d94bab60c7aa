"""DeepFM (Guo et al., 2017), the model of the Monolith paper's experiments."""

from collections.abc import Sequence

import torch

from monolith_torch.features import Features
from monolith_torch.features.batch import Batch
from monolith_torch.models.base import Model, TableOptions
from monolith_torch.models.layers import FirstOrder, Scale, perceptron


class DeepFM(Model):
    """A factorization machine and a perceptron over the same vectors."""

    def __init__(
        self,
        features: Features,
        dim: int = 16,
        *,
        hidden: Sequence[int] = (64, 32),
        table: TableOptions = None,
    ) -> None:
        super().__init__(features, dim, linear=True, table=table)
        numbers, labels = len(features.numbers), self.tasks.width
        self.first_order = FirstOrder(self.table_count, numbers, labels)
        self.pair_scale = Scale(self.vector_count, 2)
        self.deep = perceptron(self.vector_count * dim + numbers, hidden, labels)

    def forward(self, batch: Batch) -> torch.Tensor:
        rows, numbers = self.embed(batch)
        vectors = rows.stack("vector")
        flat = vectors.flatten(1)
        # The sum of the dot products of all pairs, at a cost linear in the number of features.
        pairs = (vectors.sum(dim=1).square().sum(dim=1) - torch.linalg.vecdot(flat, flat)) / 2
        deep = self.deep(torch.cat([flat, numbers], dim=1))
        return self.first_order(rows.stack("linear"), numbers) + self.pair_scale(pairs)[:, None] + deep
