"""DLRM (Naumov et al., 2019)."""

from collections.abc import Collection, Sequence
from itertools import combinations
from typing import Any, Self

import torch
from torch import nn

from monolith_torch.features import Features
from monolith_torch.models.base import Axis, Model, WeightLayout
from monolith_torch.models.layers import Projection, mlp
from monolith_torch.models.table_options import TableOptions


class DLRM(Model):
    """DLRM (Naumov et al., 2019): an MLP over the dot products of all pairs of embeddings.

    A bottom MLP turns the numeric features into one more embedding. With no numeric features, that embedding
    is a learned constant.

    Args:
        features: The features and labels to train on, usually `data.features`.
        dim: The embedding dimension of each id feature.
        bottom: The hidden layer sizes of the MLP over the numeric features. A layer of size `dim` follows
            them.
        hidden: The hidden layer sizes of the MLP over the dot products.
        table: Options for the embedding tables. They are those of `TableConfig`, as described in `Model`.

    Raises:
        InputError: The features have no label, or a layer size or a table option is invalid.
    """

    pairs: torch.Tensor

    def __init__(
        self,
        features: Features,
        dim: int = 16,
        *,
        bottom: Sequence[int] = (64,),
        hidden: Sequence[int] = (64, 32),
        table: TableOptions = None,
    ) -> None:
        super().__init__(features, dim, table=table)
        count = self.vector_count + 1
        self.bottom = mlp(max(features.number_width, 1), [*bottom, dim])
        first, second = torch.triu_indices(count, count, offset=1)
        self.register_buffer("pairs", first * count + second, persistent=False)
        self.top = mlp(dim + len(self.pairs), hidden, self.tasks.width)
        self.projection = Projection(self.vector_dims, dim)

    def forward_dense(self, vectors: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        dense = self.bottom(numbers if numbers.shape[1] else nn.functional.pad(numbers, (0, 1), value=1.0))
        fields = torch.cat([dense[:, None], self.projection(vectors)], dim=1)
        products = (fields @ fields.mT).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([dense, products], dim=1))

    def weight_layout(self) -> WeightLayout:
        pairs = {frozenset(pair): 1 for pair in combinations([None, *self.vector_dims], 2)}
        read: Axis = [self.projection.dim, pairs]
        return {
            "bottom": (None, self.features.number_places or 1),
            "top": (self.output_layout, read),
        }

    def prepare_warm_start(self, old: Self, kept: Collection[str]) -> None:
        super().prepare_warm_start(old, kept)
        if self.features.numbers and not old.features.numbers:
            first: Any = old.bottom[0]
            first.bias.data += first.weight.data[:, 0]  # the old input was the constant 1
