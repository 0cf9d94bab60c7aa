"""The vectors that a retrieval model's towers give. Their dot product is the model's score."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch

from monolith_torch.checkpoint.saved_model import original
from monolith_torch.errors import InputError
from monolith_torch.export.wanted import FirstSeen, InputRows, NamedVectors, catalogue_items
from monolith_torch.features import Features, Ragged
from monolith_torch.features.batch import Batch
from monolith_torch.models.retrieval.base import RetrievalModel
from monolith_torch.nn.devices import device_of
from monolith_torch.serving.predictor import Predictor
from monolith_torch.tasks.queries import hashes_of

# A query's attention over a long history takes far more memory than its vector.
_QUERIES_AT_ONCE = 4096


def tower_vectors(predictor: Predictor, tower: str, listed: InputRows | None) -> Iterator[NamedVectors]:
    if not isinstance(model := original(predictor.model), RetrievalModel):
        raise InputError(f"a {type(model).__name__} has no towers: name a table to export")
    if tower == "item":
        return _items(model, listed)
    if tower != "query":
        raise InputError(f"tower={tower} must be item or query")
    if listed is None:
        columns = ", ".join(model.features.query_side.columns)
        raise InputError(f"tower=query needs input=FILE, with the queries' columns: {columns}")
    side = model.features.query_side
    for column in (each for given in side.past.given.values() for each in given.columns):
        if listed.has(column, side):
            raise InputError(
                f"the input has a history, {column!r}, and an export uses the stored ones: remove it"
            )
    return _queries(model, listed)


@torch.no_grad()
def _items(model: RetrievalModel, listed: InputRows | None) -> Iterator[NamedVectors]:
    """The last dimension is the item's popularity."""
    catalogue = model.catalogue
    found = _listed_items(model, listed) if listed else ((*each, None) for each in catalogue_items(catalogue))
    for spelled, ids, raw in found:
        vectors, are_known = (each.numpy(force=True) for each in model.item_vectors(ids, raw))
        popularity = catalogue.popularity(catalogue.frequencies(ids)[0])
        yield NamedVectors(
            pa.table({model.sides.item: spelled}), np.column_stack([vectors, popularity]), are_known
        )


def _listed_items(
    model: RetrievalModel, listed: InputRows
) -> Iterator[tuple[pa.Array, np.ndarray, pa.Table | None]]:
    """A file with the items' features gives those. One with ids alone leaves them to the catalogue."""
    side, name, column = model.features.item_side, model.sides.item, model.catalogue.id_column
    alone = Features([spec for spec in side.ids if spec.name == name], id_rules=side.id_rules)
    has_features = any(listed.has(each, side) for each in side.columns if each != column)
    seen = FirstSeen()
    for raw, encoded in listed.blocks(side if has_features else alone):
        found = Ragged.from_arrow(encoded[name])
        if len(places := seen.places_in(found.ids)):
            raw = raw.take(found.rows[places])
            yield raw[column], found.ids[places], raw if has_features else None


@torch.no_grad()
def _queries(model: RetrievalModel, listed: InputRows) -> Iterator[NamedVectors]:
    """The last dimension is 1, which picks up the item's popularity."""
    side, seen = model.features.query_side, FirstSeen()
    for raw, encoded in listed.blocks(side):
        keys = hashes_of(side, Batch.from_arrow(side, encoded), side.id_names + side.number_names)
        places = seen.places_in(keys)
        for start in range(0, len(places), _QUERIES_AT_ONCE):
            own = places[start : start + _QUERIES_AT_ONCE]
            batch = Batch.from_arrow(side, encoded.take(own)).to(device_of(model))
            vectors, are_known = (each.numpy(force=True) for each in model.query_vectors(batch))
            yield NamedVectors(raw.take(own), np.column_stack([vectors, np.ones(len(own))]), are_known)
