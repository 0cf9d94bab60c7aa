"""What retrieval models share: two sides, a catalogue, and a softmax over a sample of it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from monolith_torch.data.dataset import Dataset
from monolith_torch.errors import InputError
from monolith_torch.features import Features, Ragged, RawColumns, read_ids
from monolith_torch.features.batch import Batch
from monolith_torch.features.pipeline import NO_GROUP
from monolith_torch.features.sides import Sides
from monolith_torch.models.base import Model
from monolith_torch.nn.devices import device_of
from monolith_torch.nn.model_tables import have_rows
from monolith_torch.nn.retrieval.candidates import draw_candidates
from monolith_torch.nn.retrieval.catalogue import Catalogue, Sightings

MOST_NEGATIVES = 1 << 14  # in-batch or sampled: a step's memory is rows times negatives

Vectors = Mapping[str, torch.Tensor]


class Contrast(NamedTuple):
    """The inputs of a retrieval model's cross-entropy loss.

    Attributes:
        rows: The indices of the batch's positive rows, as int64 `[positives]`.
        logits: Their logits for the step's candidate items, as `[positives, candidates]`.
        targets: The index of each row's own item among the candidates, as int64 `[positives]`.
    """

    rows: torch.Tensor
    logits: torch.Tensor
    targets: torch.Tensor


class TowerInput(NamedTuple):
    """What one tower needs: the ids to look up, and a function from embeddings and numbers to its output.

    A row counts as known if one of its `identifying` features has an embedding, or if `are_known` says so.
    """

    bags: dict[str, Ragged]
    vectors: Callable[[Vectors, torch.Tensor], torch.Tensor]
    identifying: list[str]
    are_known: np.ndarray | bool


class RetrievalModel(Model):
    """The base of retrieval models: a score is the item's log popularity plus the towers' dot product.

    Popularity is counted and not learned, so it follows a trend at once, and an untrained model recommends by
    popularity alone. A tower is a module that takes its side's embeddings, by feature name, and that side's
    standardized numeric features. It returns `[n, dim]`.
    """

    is_retrieval = True
    grouped_by: str | None = None  # the feature whose rows are cheaper to train on together
    query_tower: torch.nn.Module
    item_tower: torch.nn.Module

    def __init__(
        self,
        features: Features,
        dim: int,
        sides: Sides,
        negatives: int,
        query_features: Sequence[str] = (),
        **options: Any,
    ) -> None:
        if type(self).forward is not RetrievalModel.forward:
            raise InputError(
                "recommending calls the towers, and not `forward`: replace query_tower or item_tower"
            )
        if not (isinstance(negatives, int) and 0 <= negatives <= MOST_NEGATIVES):
            raise InputError(f"negatives={negatives!r} must be a whole number from 0 to {MOST_NEGATIVES:,}")
        super().__init__(dataclasses.replace(features, sides=sides), dim, **options)
        self.sides, self.negatives = sides, negatives
        self.query_features = [query_features] if isinstance(query_features, str) else list(query_features)
        asked = self.features.query_side.id_names + self.features.query_side.number_names
        for name in (name for name in self.query_features if name not in asked):
            raise InputError(f"query_features names {name!r}, and the query has {', '.join(asked)}")
        own = {sides.item, *sides.item_features, *self.features.item_statistics}
        self._statistics = {spec.name for spec in features.statistics}
        self.item_dims = {name: size for name, size in self.vector_dims.items() if name in own}
        self.query_dims = {name: size for name, size in self.vector_dims.items() if name not in own}
        self.item_table = features.tables[sides.item]
        self.catalogue = Catalogue(self.features, self.tables.rows.configs[self.item_table])

    def forward(self, batch: Batch) -> torch.Tensor:
        """Scores each row's item for that row's query.

        Args:
            batch: Examples with the features of both sides.

        Returns:
            The scores, as float32 `[batch, 1]`. They are not probabilities.
        """
        asking = self._ask(batch := self._with_past(batch))
        rows = self._look_up(self._bags(batch, self.item_dims) | asking.bags)
        numbers = self.standardize(batch.numbers)
        queries = asking.vectors(rows, numbers)
        items = self._tower(self.item_tower, self.features.item_side, rows, numbers)
        ids = batch.ragged(self.sides.item).firsts(NO_GROUP)
        popularity = torch.from_numpy(self.catalogue.popularity(self.catalogue.frequencies(ids)[0]))
        return ((queries * items).sum(dim=1) + popularity.to(items))[:, None]

    def query_vectors(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs the query tower.

        Args:
            batch: Examples with at least the query's features.

        Returns:
            The tower's outputs as `[batch, dim]`, and a bool `[batch]` that is True where the model knows
                anything about the query.
        """
        return self._side(self.features.query_side, batch, self._ask(self._with_past(batch)))

    def item_vectors(self, ids: np.ndarray, raw: pa.Table | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs the item tower on items of the catalogue.

        Args:
            ids: The items' encoded ids, as int64 `[n]`.
            raw: The items' raw columns, to use in place of the values that the catalogue has.

        Returns:
            The tower's outputs as `[n, dim]`, and a bool `[n]` that is True where any feature of the item has
                an embedding or a nonzero value.
        """
        side = self.features.item_side
        if not self.sides.item_features:
            encoded = pa.table({self.sides.item: Ragged(ids, np.arange(len(ids) + 1)).to_arrow()})
        else:
            encoded = side.encode(self.catalogue.raw(ids) if raw is None else raw, labelled=False)
        batch = self._with_past(Batch.from_arrow(side, encoded).to(device_of(self)))
        bags, tower = self._bags(batch, self.item_dims), partial(self._tower, self.item_tower, side)
        return self._side(side, batch, TowerInput(bags, tower, list(bags), False))

    def contrast(self, batch: Batch) -> Contrast:
        """Computes the logits of the sampled softmax, for a training loop of your own.

        Each positive is compared with the distinct items in other users' rows, and with `negatives` items
        from earlier steps. The cross entropy of these logits estimates that over the whole catalogue.

        Args:
            batch: A batch of `data.with_features(model.features)`.

        Returns:
            A named tuple. Its `logits` are `[positives, candidates]`, its `targets` are int64 `[positives]`,
                and its `rows` are the positives' indices in the batch.

        Raises:
            InputError: The batch has more than 16,384 rows.
        """
        if len(batch) > MOST_NEGATIVES:
            raise InputError(f"a retrieval model's batch_size is at most {MOST_NEGATIVES:,}")
        rows = np.flatnonzero(self.tasks.are_positive(batch))
        users = batch.ragged(self.sides.user) if self.sides.user else None
        # A sampled item's stored statistics may be newer than the batch's, which would reveal it as a
        # negative.
        count = 0 if self.features.item_statistics else self.negatives
        drawn = draw_candidates(self.catalogue, batch.ragged(self.sides.item), users, rows, count)
        # A user whose row is no positive has nothing to learn, and gets no row.
        asked = self._ask((batch := self._with_past(batch)).take(rows))
        vectors = self._look_up(self._bags(batch, self.item_dims) | asked.bags)
        numbers = self.standardize(batch.numbers)
        asking, offering = (torch.from_numpy(each).to(numbers.device) for each in (rows, drawn.item_rows))
        queries = asked.vectors(vectors, numbers[asking])
        offered = {name: vectors[name].index_select(0, offering) for name in self.item_dims}
        items = [self._tower(self.item_tower, self.features.item_side, offered, numbers[offering])]
        items += [self.item_vectors(drawn.sampled)[0]] if len(drawn.sampled) else []
        logits = drawn.offsets.to(queries).addmm_(queries, torch.cat(items).T)
        return Contrast(asking, logits, drawn.targets.to(logits.device))

    def sightings(self, batch: Batch) -> Sightings:
        """Collects what the catalogue records about a batch: its items, their columns, times and positives.

        Args:
            batch: The batch that was just trained on.

        Returns:
            The argument for `take_in`.
        """
        items, times = batch.ragged(self.sides.item), batch.timestamps
        rows = items.rows
        columns = {name: values.take(rows) for name, values in batch.item_columns.items()}
        times = np.zeros(len(rows)) if times is None else times[rows]
        return Sightings(len(batch), items.ids, self.tasks.are_positive(batch)[rows], times, columns)

    def take_in(self, seen: Sightings, owns: Callable[[np.ndarray], np.ndarray] | None = None) -> None:
        """Updates the catalogue's items and counts. Call it after the optimizer's step.

        If the model has no `item_features`, an item enters the catalogue only once it has an embedding.

        Args:
            seen: What `sightings` returned.
            owns: With several workers, a function from int64 ids to a bool mask of those that this worker
                writes. By default it writes all.
        """

        def admits(ids: np.ndarray) -> np.ndarray:
            own = np.ones(len(ids), bool) if owns is None else owns(ids)
            if not self.sides.item_features:
                own[own] = have_rows(self.tables.rows, self.item_table, ids[own])
            return own

        self.catalogue.update(seen, admits)

    def add_items(self, items: Any) -> None:
        """Adds items that have had no events to the catalogue, or updates the features of existing ones.

        Args:
            items: The item's id and feature columns, as a `Dataset` or in any form that `predict` takes.

        Raises:
            InputError: The model has no `item_features`, or a column is missing or has an invalid value.
        """
        side = self.features.item_side
        if not self.sides.item_features:
            raise InputError("the model has no item_features, so it can only learn items from their events")
        for raw in items.with_features(side).raw() if isinstance(items, Dataset) else [side.tabulate(items)]:
            columns = RawColumns(raw, side.id_rules)
            ids, kept = read_ids(columns, self.catalogue.id_column), side.keep(columns)
            side.encode(raw, labelled=False)  # a bad value must not get in
            kept = {name: values.take(ids.rows) for name, values in kept.items()}
            self.take_in(Sightings(0, ids.ids, np.zeros(len(ids.ids), bool), np.zeros(len(ids.ids)), kept))

    def _ask(self, batch: Batch) -> TowerInput:
        """Prepares the query tower's input, from a batch with the query's features and its `past`."""
        bags = self._bags(batch, self.query_dims)

        def queries(vectors: Vectors, numbers: torch.Tensor) -> torch.Tensor:
            return self._tower(self.query_tower, self.features.query_side, vectors, numbers)

        return TowerInput(bags, queries, list(bags), False)

    def _with_past(self, batch: Batch) -> Batch:
        return batch if self.past is None else dataclasses.replace(batch, past=self.past_of(batch))

    def _bags(self, batch: Batch, names: Collection[str]) -> dict[str, Ragged]:
        own = {name: batch.ragged(name) for name in names if name in batch.ids}
        if batch.past and len(own) < len(names):
            own |= (
                batch.past.buckets if batch.past.buckets.keys() >= set(names) - set(own) else batch.past.ids()
            )
        return {name: own[name] for name in names}

    def _side(self, side: Features, batch: Batch, asking: TowerInput) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs one tower without counting its ids for admission or updating the standardization."""
        vectors = self._look_up(asking.bags)
        vectors.leave_uncounted()
        numbers, places = batch.numbers, self.features.number_places
        if numbers.shape[1] < self.features.number_width:  # the other side's are missing
            numbers = numbers.new_zeros(len(batch), self.features.number_width)
            for name, place in side.number_places.items():
                numbers[:, places[name]] = batch.numbers[:, place]
        with torch.no_grad():
            standardized = self.standardize(numbers)
        identifying = [vectors[name] for name in asking.identifying if name not in self._statistics]
        are_known = torch.cat([*identifying, self._numbers_of(side, numbers)], dim=1).any(dim=1)
        are_known = are_known | torch.as_tensor(asking.are_known).to(are_known)
        return asking.vectors(vectors, standardized), are_known

    def _tower(self, tower: Any, side: Features, vectors: Vectors, numbers: torch.Tensor) -> torch.Tensor:
        names = self.item_dims if tower is self.item_tower else self.query_dims
        return tower({name: vectors[name] for name in names}, self._numbers_of(side, numbers))

    def _numbers_of(self, side: Features, numbers: torch.Tensor) -> torch.Tensor:
        places = self.features.number_places
        return torch.cat([numbers[:, :0], *(numbers[:, places[name]] for name in side.number_names)], dim=1)
