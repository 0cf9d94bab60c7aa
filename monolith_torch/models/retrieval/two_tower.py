"""Two towers of any features."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.features.sides import find_sides
from monolith_torch.features.specs import is_finite
from monolith_torch.models.base import WeightLayout
from monolith_torch.models.layers import Projection, mlp
from monolith_torch.models.retrieval.base import RetrievalModel, Vectors
from monolith_torch.models.table_options import TableOptions

_WITHOUT_ID = 0.1  # the fraction of training rows in which a tower's own id is dropped


class Tower(nn.Module):
    """Sums a side's embeddings, a linear map of its numeric features, and the output of any `hidden` layers.

    The sum's norm is softly limited to `length`. A small sum stays small, so that barely trained ids have
    little effect. In training, `own_id` is dropped from some rows, so that the other features work without
    it.
    """

    def __init__(
        self,
        dims: Mapping[str, int],
        numbers: Mapping[str, slice],
        dim: int,
        hidden: Sequence[int],
        own_id: str | None,
        length: float = 1.0,
    ) -> None:
        super().__init__()
        width = sum(place.stop - place.start for place in numbers.values())
        self.dims, self.numbers, self.length = dims, numbers, length
        self.own_id = own_id if len(dims) > 1 or numbers else None
        self.projection, self.weight = Projection(dims, dim), nn.Parameter(torch.zeros(dim, width))
        self.hidden = mlp(sum(dims.values()) + width, hidden, dim) if hidden else None
        for parameter in self.hidden[-1].parameters() if self.hidden else ():
            nn.init.zeros_(parameter)  # or random outputs would dominate the initial embeddings

    def forward(self, vectors: Vectors, numbers: torch.Tensor) -> torch.Tensor:
        if self.training and self.own_id:
            is_kept = torch.rand(len(numbers), 1, device=numbers.device) >= _WITHOUT_ID
            vectors = {**vectors, self.own_id: vectors[self.own_id] * is_kept}
        flat = torch.cat([*vectors.values(), numbers[:, :0]], dim=1)
        total = torch.addmm(self.projection(flat).sum(dim=1), numbers, self.weight.T)
        if self.hidden:
            total = total + self.hidden(torch.cat([flat, numbers], dim=1))
        return total * (self.length * (1 + total.square().sum(dim=1, keepdim=True)).rsqrt())


class TwoTower(RetrievalModel):
    """A two-tower retrieval model, which recommends items from its catalogue: the items that it has seen.

    An item's score is the log of its recent popularity plus the dot product of the two towers' outputs. The
    model is trained by a sampled softmax. A subclass may replace `query_tower` and `item_tower`, but not
    `forward`.

    Args:
        features: The features and labels to train on, usually `data.features`.
        dim: The dimension of the embeddings and of both towers' outputs.
        item: The id feature to recommend. The default is the one with a name such as "item" or "movie_id".
        item_features: The other features that describe the item. Lookups, crosses and statistics of these are
            added automatically. All remaining features belong to the query.
        query_features: Query features that may be predictable from the item in the data. Training otherwise
            rejects such a feature as leakage, so list only those known before the item is chosen.
        user: The id feature that identifies the user. The default is the one with a name such as "user_id",
            or the query's only id.
        label: The binary label whose positives are trained on, if there are several. With no labels, every
            row is a positive.
        hidden: The hidden layer sizes of an MLP in each tower, whose output is added to the embeddings' sum.
        temperature: The softmax temperature. The towers can change a score by at most its inverse.
        negatives: The number of items from earlier steps that each step samples as negatives. They are added
            to the in-batch negatives. At most 16,384.
        table: Options for the embedding tables. They are those of `TableConfig`, as described in `Model`.

    Raises:
        InputError: The item, user or label cannot be identified, a feature reads both the item and the query,
            or an argument is invalid.
    """

    optimizer_defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "rows": {"name": "adagrad", "lr": 0.1, "initial_accumulator_value": 10.0}
    }
    query_tower: Tower
    item_tower: Tower

    def __init__(
        self,
        features: Features,
        dim: int = 64,
        *,
        item: str | None = None,
        item_features: Sequence[str] = (),
        query_features: Sequence[str] = (),
        user: str | None = None,
        label: str | None = None,
        hidden: Sequence[int] = (),
        temperature: float = 0.15,
        negatives: int = 512,
        table: TableOptions = None,
    ) -> None:
        if not (is_finite(temperature) and temperature > 0):
            raise InputError(f"temperature={temperature!r} must be above 0")
        sides = find_sides(features, item, item_features, user, label)
        super().__init__(features, dim, sides, negatives, query_features, table=table)
        asked, offered = self.features.query_side.number_places, self.features.item_side.number_places
        self.query_tower = Tower(self.query_dims, asked, dim, hidden, sides.user, 1 / temperature)
        self.item_tower = Tower(self.item_dims, offered, dim, hidden, sides.item)

    def weight_layout(self) -> WeightLayout:
        layout: dict[str, Any] = {}
        for name, tower in (("query_tower", self.query_tower), ("item_tower", self.item_tower)):
            layout[f"{name}.weight"] = (None, tower.numbers)
            layout |= {f"{name}.hidden": (None, [tower.dims, tower.numbers])} if tower.hidden else {}
        return layout
