"""The models that rely on first-order weights, which FTRL trains."""

from collections.abc import Sequence
from typing import ClassVar

import torch

from monolith_torch.features import Cross, Features
from monolith_torch.features.batch import Batch
from monolith_torch.models.base import Model, WeightLayout
from monolith_torch.models.fast.factorization import factorized
from monolith_torch.models.layers import FirstOrder, Gains, mlp
from monolith_torch.models.table_options import TableOptions

# Gradients are means over a batch, so beta is far below the 1 that suits single examples.
_FTRL = {"name": "ftrl", "lr": 0.1, "beta": 1e-3}


class LogisticRegression(Model):
    """Logistic regression with a weight for each id and numeric feature (McMahan et al., 2013).

    By default the ids' weights are trained by FTRL. Add `Cross` features to give it interactions.

    Args:
        features: The features and labels to train on, usually `data.features`.
        table: Options for the embedding tables. They are those of `TableConfig`, as described in `Model`.

    Raises:
        InputError: The features have no label, or a table option is invalid.
    """

    # With no MLP to help them, these weights have further to go than those of Wide&Deep.
    optimizer_defaults: ClassVar = {"linear": _FTRL | {"lr": 0.2}, "dense": {"name": "adam", "lr": 0.005}}

    def __init__(self, features: Features, *, table: TableOptions = None) -> None:
        super().__init__(features, None, linear=True, table=table)
        self.first_order = FirstOrder(self.table_count, features.number_width, self.tasks.width)
        self.gains = Gains(self.tables)

    def forward(self, batch: Batch) -> torch.Tensor:
        fused = factorized(self, LogisticRegression, batch, (self.gains,))
        return fused[0] if fused else super().forward(batch)

    def forward_dense(
        self, vectors: torch.Tensor, numbers: torch.Tensor, linear: torch.Tensor
    ) -> torch.Tensor:
        return self.first_order(self.gains(linear), numbers)

    def weight_layout(self) -> WeightLayout:
        return {}  # not redundant: a warm start treats a class that defines this as fully described


class WideAndDeep(Model):
    """Wide & Deep (Cheng et al., 2016): a linear model on all features, and an MLP on all but the crosses.

    Args:
        features: The features and labels to train on, usually `data.features`.
        dim: The embedding dimension of each id feature.
        hidden: The sizes of the MLP's hidden layers.
        table: Options for the embedding tables. They are those of `TableConfig`, as described in `Model`.

    Raises:
        InputError: The features have no label, or a layer size or a table option is invalid.
    """

    optimizer_defaults: ClassVar = {"linear": _FTRL}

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
        numbers, labels = features.number_width, self.tasks.width
        self.wide = FirstOrder(self.table_count, numbers, labels)
        self.deep = mlp(self.input_width, hidden, labels)
        self.gains = Gains(self.tables)

    def forward_dense(
        self, vectors: torch.Tensor, numbers: torch.Tensor, linear: torch.Tensor
    ) -> torch.Tensor:
        deep = self.deep(torch.cat([vectors, numbers], dim=1))
        return self.wide(self.gains(linear), numbers) + deep

    def weight_layout(self) -> WeightLayout:
        return {"deep": (self.output_layout, self.input_layout)}
