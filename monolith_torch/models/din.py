"""The Deep Interest Network (Zhou et al., 2018): the candidate item decides which past events matter."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from monolith_torch.errors import check_count
from monolith_torch.features import Features
from monolith_torch.features.batch import Batch
from monolith_torch.features.past.usual import with_ranking_history
from monolith_torch.models.base import DAMPED_ADAGRAD, Model, WeightLayout
from monolith_torch.models.fast.attention import PulledRows
from monolith_torch.models.fast.stock import computes_as, is_stock
from monolith_torch.models.fast.tensors import suit_kernels
from monolith_torch.models.layers import FirstOrder, Projection, mlp
from monolith_torch.models.table_options import TableOptions
from monolith_torch.nn.collection import DynamicEmbeddingCollection
from monolith_torch.nn.rows import Rows


class Attention(nn.Module):
    """Each head scores an event by its position, and by a query's dot product with the sum of its fields.

    A head can also attend to nothing, so that a short history has less effect than a long one.
    """

    def __init__(self, inputs: int, fields: Mapping[str, int], dim: int, length: int, heads: int) -> None:
        super().__init__()
        self.query, self.projection = nn.Linear(inputs, heads * dim), Projection(fields, dim)
        # The first head begins with a long memory, and the last with a short one.
        slopes = torch.logspace(-math.log2(length), -2, heads, base=2)[:, None]
        self.places = nn.Parameter(slopes * torch.arange(1.0 - length, 1.0))

    def queries(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.query(inputs).unflatten(1, (len(self.places), -1))

    def forward(self, inputs: torch.Tensor, events: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Maps `[batch, inputs]`, `[batch, length, width]` and the mask to `[batch, heads * dim]`."""
        events = self.projection(events.flatten(0, 1)).sum(dim=1).unflatten(0, mask.shape)
        scores = (self.queries(inputs) @ events.mT + self.places).masked_fill(~mask[:, None], -torch.inf)
        return (nn.functional.pad(scores, (0, 1)).softmax(dim=2)[:, :, :-1] @ events).flatten(1)


class DIN(Model):
    """The Deep Interest Network (Zhou et al., 2018): attention over each history and sequence, then an MLP.

    If the features have no history and no sequence, the model adds a history of each user's items and labels.

    Args:
        features: The features and labels to train on, usually `data.features`.
        dim: The embedding dimension of each id feature.
        heads: The number of attention heads.
        hidden: The sizes of the MLP's hidden layers.
        length: The number of events in the history that is added if the features have none.
        table: Options for the embedding tables. They are those of `TableConfig`, as described in `Model`.

    Raises:
        InputError: The features have no label, an argument is invalid, or a history must be added and the
            user and item features cannot be identified by their names.
    """

    optimizer_defaults: ClassVar = {"rows": DAMPED_ADAGRAD, "dense": {"name": "adam", "lr": 0.003}}

    def __init__(
        self,
        features: Features,
        dim: int = 16,
        *,
        heads: int = 2,
        hidden: Sequence[int] = (64, 32),
        length: int = 50,
        table: TableOptions = None,
    ) -> None:
        check_count("heads", heads)
        if isinstance(features, Features) and not (features.histories or features.sequences):
            features = with_ranking_history(features, length)
        names = [
            *getattr(features, "sequences", ()),
            *(each.name for each in getattr(features, "histories", ())),
        ]
        super().__init__(features, dim, linear=True, table=table, unpooled=names)
        self.interest_widths = dict.fromkeys(names, heads * dim)
        self.attention = nn.ModuleList(
            Attention(self.input_width, self._dims_of(name), dim, self._unpooled[name], heads)
            for name in names
        )
        self.first_order = FirstOrder(self.table_count, features.number_width, self.tasks.width)
        self.deep = mlp(self.input_width + sum(self.interest_widths.values()), hidden, self.tasks.width)

    def forward(self, batch: Batch) -> torch.Tensor:
        if not self._suits_kernels(batch):
            return super().forward(batch)
        if (pulled := self.tables._distinct_rows(self.ids_of(batch), len(batch))) is None:
            return super().forward(batch)
        rows, numbers = PulledRows(pulled), self.standardize(batch.numbers)
        vectors, linear = rows.pooled()
        inputs = torch.cat([vectors.flatten(1), numbers], dim=1)
        interests = [
            rows.attended(self._history_fields.get(name, [name]), own.queries(inputs), own.places)
            for name, own in self._attentions()
        ]
        return self.first_order(linear, numbers) + self.deep(torch.cat([inputs, *interests], dim=1))

    def forward_dense(
        self,
        vectors: torch.Tensor,
        numbers: torch.Tensor,
        linear: torch.Tensor,
        sequences: Mapping[str, tuple[torch.Tensor, torch.Tensor]],
    ) -> torch.Tensor:
        inputs = torch.cat([vectors, numbers], dim=1)
        interests = [own(inputs, *sequences[name]) for name, own in self._attentions()]
        return self.first_order(linear, numbers) + self.deep(torch.cat([inputs, *interests], dim=1))

    def weight_layout(self) -> WeightLayout:
        queries = {f"attention.{n}.query": (None, self.input_layout) for n in range(len(self.attention))}
        inputs = [self.input_layout, self.interest_widths]
        return {"attention": list(self.interest_widths), "deep": (self.output_layout, inputs), **queries}

    def _suits_kernels(self, batch: Batch) -> bool:
        if not suit_kernels(batch.numbers, *self.attention.parameters()):
            return False
        parts = self.tables, self.tables.rows, *self.attention
        return (
            not torch.is_autocast_enabled("cpu")
            and computes_as(self, DIN)
            and all(is_stock(part, (DynamicEmbeddingCollection, Rows, Attention)) for part in parts)
            and not any(own.projection.projected for _, own in self._attentions())
        )

    def _attentions(self) -> Iterator[tuple[str, Any]]:
        return zip(self.interest_widths, self.attention, strict=True)
