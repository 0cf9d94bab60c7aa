"""SASRec (Kang and McAuley, 2018): the next item, from a transformer over a user's last ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from monolith_torch.errors import InputError, check_count
from monolith_torch.features import Features
from monolith_torch.features.batch import Batch
from monolith_torch.features.past.recalled import Events
from monolith_torch.features.past.usual import with_history
from monolith_torch.features.sides import find_sides
from monolith_torch.features.specs import is_finite
from monolith_torch.kernels.timelines.events import find_windows
from monolith_torch.models.base import WeightLayout
from monolith_torch.models.layers import Projection
from monolith_torch.models.retrieval.base import RetrievalModel, TowerInput, Vectors
from monolith_torch.models.retrieval.causal import CausalEncoder
from monolith_torch.models.retrieval.two_tower import Tower
from monolith_torch.models.table_options import TableOptions
from monolith_torch.nn.model_tables import have_rows


class SASRec(RetrievalModel):
    """SASRec (Kang and McAuley, 2018): next-item retrieval by a causal transformer over a user's history.

    It reads the first history in the features. If there is none, it adds one of each user's positives. The
    user's id has no embedding, and any other query features are added to the transformer's output. It has the
    same methods and catalogue as `TwoTower`.

    Args:
        features: The features and labels to train on, usually `data.features`.
        dim: The dimension of the embeddings and of the transformer.
        item: The id feature to recommend. The default is the one with a name such as "item" or "movie_id".
        item_features: The other features that describe the item. Lookups, crosses and statistics of these are
            added automatically. All remaining features belong to the query.
        query_features: Query features that may be predictable from the item in the data. Training otherwise
            rejects such a feature as leakage, so list only those known before the item is chosen.
        user: The id feature that identifies the user. The default is the one with a name such as "user_id",
            or the query's only id.
        label: The binary label whose positives are trained on, if there are several. With no labels, every
            row is a positive.
        length: The number of events in the history that is added if the features have none.
        blocks: The number of transformer blocks.
        heads: The number of attention heads, which must divide `dim`.
        dropout: The dropout probability in the transformer.
        negatives: The number of items from earlier steps that each step samples as negatives. They are added
            to the in-batch negatives. At most 16,384.
        table: Options for the embedding tables. They are those of `TableConfig`, as described in `Model`.

    Raises:
        InputError: The item, user or label cannot be identified, a feature reads both the item and the query,
            or an argument is invalid.
    """

    optimizer_defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "rows": {"name": "adagrad", "lr": 0.1, "initial_accumulator_value": 10.0},
        "dense": {"name": "adam", "lr": 0.002},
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
        length: int = 50,
        blocks: int = 2,
        heads: int = 1,
        dropout: float = 0.2,
        negatives: int = 512,
        table: TableOptions = None,
    ) -> None:
        for name, count in (("dim", dim), ("blocks", blocks), ("heads", heads)):
            check_count(name, count)
        if dim % heads:
            raise InputError(f"heads={heads} must divide dim={dim}")
        if not (is_finite(dropout) and 0 <= dropout < 1):
            raise InputError(f"dropout={dropout!r} must be at least 0 and below 1")
        sides = find_sides(features, item, item_features, user, label)
        if not features.histories:
            features = with_history(
                features, sides.user, [sides.item], length, given=sides.positives, since=False
            )
        super().__init__(features, dim, sides, negatives, query_features, table=table)
        self._layout = layout = self.features.past.layouts[features.histories[0].name]
        self.grouped_by, self.event_dims = (
            layout.spec.keys[0],
            {f.name: self.query_dims[f.name] for f in layout.fields},
        )
        unread = [*layout.tables, *([sides.user] if layout.spec.key == sides.user else [])]
        self.query_dims = {name: size for name, size in self.query_dims.items() if name not in unread}
        asked, offered = self.features.query_side.number_places, self.features.item_side.number_places
        self.projection = Projection(self.event_dims, dim)
        self.encoder = CausalEncoder(dim, layout.spec.length, blocks, heads, dropout)
        self.query_tower = Tower(self.query_dims, asked, dim, (), None, dim**0.5)
        self.item_tower = Tower(self.item_dims, offered, dim, (), sides.item)

    def weight_layout(self) -> WeightLayout:
        return {
            f"{name}.weight": (None, getattr(self, name).numbers) for name in ("query_tower", "item_tower")
        }

    def known_by(self) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
        """Returns, by feature, a function that says which ids are known: users have a history, not a row."""
        assert self.past is not None
        user, spec = str(self.sides.user), self._layout.spec
        return {user: partial(have_rows, self.past.rows, f"{spec.name}.events")} if spec.key == user else {}

    def _ask(self, batch: Batch) -> TowerInput:
        """Rows whose histories overlap share a window, so that each of its positions has a loss."""
        assert batch.past is not None
        events, others = batch.past.histories[self._layout.spec.name], super()._ask(batch)
        windows, owners = _windows(events, may_cut=self.training)
        rows = np.flatnonzero(events.lengths)
        places = events.spans[rows, 1] - 1 - windows.spans[owners[rows], 0]
        bags = {name: own for name, own in windows.each_event().ids().items() if name in self.event_dims}

        def queries(vectors: Vectors, numbers: torch.Tensor) -> torch.Tensor:
            inputs = self.projection(torch.cat([vectors[name] for name in bags], dim=1)).sum(dim=1)
            outputs = self.encoder.at(inputs * inputs.shape[1] ** 0.5, windows.lengths, owners[rows], places)
            return others.vectors(vectors, numbers).index_add(
                0, torch.from_numpy(rows).to(outputs.device), outputs
            )

        return TowerInput(others.bags | bags, queries, others.identifying, events.lengths > 0)


def _windows(events: Events, may_cut: bool) -> tuple[Events, np.ndarray]:
    """Returns spans that cover the rows' last events, longest first, and the index of each row's span."""
    order = np.flatnonzero(events.lengths)
    order = order[np.argsort(-events.spans[order, 1], kind="stable")]
    spans, owners = np.empty_like(events.spans), np.zeros(len(events.spans), np.int64)
    spans = spans[: find_windows(events.spans, order, may_cut, spans, owners)]
    by_length = np.argsort(spans[:, 0] - spans[:, 1], kind="stable")
    return replace(events, spans=spans[by_length]), by_length.argsort()[owners] if len(spans) else owners
