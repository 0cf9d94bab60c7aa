"""The models that lean on first-order weights, trained by FTRL."""

from collections.abc import Sequence

import torch

from monolith_torch.features import Cross, Features
from monolith_torch.features.batch import Batch
from monolith_torch.models.base import Model, TableOptions
from monolith_torch.models.layers import FirstOrder, perceptron

# Gradients are means over a batch, so beta is far below the 1 that suits single examples.
_FTRL = {"name": "ftrl", "lr": 0.1, "beta": 1e-3}


class LogisticRegression(Model):
    """One weight for each id and each number (McMahan et al., 2013). Crosses give it interactions."""

    linear_optimizer = _FTRL

    def __init__(self, features: Features, *, table: TableOptions = None) -> None:
        super().__init__(features, None, linear=True, table=table)
        self.first_order = FirstOrder(self.table_count, len(features.numbers), self.tasks.width)

    def forward(self, batch: Batch) -> torch.Tensor:
        rows, numbers = self.embed(batch)
        return self.first_order(rows.stack("linear"), numbers)


class WideAndDeep(Model):
    """Logistic regression on all features, and a perceptron on all but the crosses (Cheng et al., 2016)."""

    linear_optimizer = _FTRL

    def __init__(
        self,
        features: Features,
        dim: int = 16,
        *,
        hidden: Sequence[int] = (64, 32),
        table: TableOptions = None,
    ) -> None:
        crosses = [spec.name for spec in features.ids if isinstance(spec, Cross)]
        only_crosses = len(crosses) == len(features.ids)
        super().__init__(
            features, dim, linear=True, table=table, without_vectors=() if only_crosses else crosses
        )
        numbers, labels = len(features.numbers), self.tasks.width
        self.wide = FirstOrder(self.table_count, numbers, labels)
        self.deep = perceptron(self.vector_count * dim + numbers, hidden, labels)

    def forward(self, batch: Batch) -> torch.Tensor:
        rows, numbers = self.embed(batch)
        deep = self.deep(torch.cat([rows.stack("vector").flatten(1), numbers], dim=1))
        return self.wide(rows.stack("linear"), numbers) + deep
