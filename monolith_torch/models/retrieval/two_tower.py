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
from monolith_torch.models.layers import Projection, perceptron
from monolith_torch.models.retrieval.base import RetrievalModel, Vectors
from monolith_torch.models.table_options import TableOptions

_WITHOUT_ID = 0.1  # the share of rows


class Tower(nn.Module):
    """The sum of a side's vectors, of a linear map of its numbers, and of any `hidden` layers' output.

    A long sum is drawn in to `length`. A short one stays short, so that what has hardly been trained has
    hardly any say. In training some rows go without `own_id`, so that the other features can stand alone.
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
        self.hidden = perceptron(sum(dims.values()) + width, hidden, dim) if hidden else None
        for parameter in self.hidden[-1].parameters() if self.hidden else ():
            nn.init.zeros_(parameter)  # or it would drown the first vectors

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
    """Recommends items from its catalogue. docs/retrieval.md has examples.

    Args:
        item: The id feature to recommend. By default the one with a name such as "item" or "movie_id".
        item_features: The others that tell of the item. Lookups by these are the item's too.
        query_features: Any that follow from the item in the data, and yet are known before it is chosen.
        user: The id feature that says whose row it is. By default the one with such a name, or the only one.
        label: The binary label whose positives to learn from, if there are several.
        temperature: The towers can move a score by at most its inverse.
        negatives: How many items of earlier steps a step samples, beside those of its own rows.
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
