"""The vectors that a retrieval model's towers give. Their dot product is the model's score."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from monolith_torch.checkpoint.saved_model import original
from monolith_torch.errors import InputError
from monolith_torch.export.wanted import FirstSeen, InputRows, NamedVectors, catalogue_items, in_parts
from monolith_torch.features import Features, Ragged
from monolith_torch.features.batch import Batch
from monolith_torch.models.retrieval.base import RetrievalModel
from monolith_torch.retrieval.embedding import embed_items, embed_queries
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


def _items(model: RetrievalModel, listed: InputRows | None) -> Iterator[NamedVectors]:
    everything = ((*each, None) for each in catalogue_items(model.catalogue))
    for spelled, ids, raw in _listed_items(model, listed) if listed else everything:
        yield NamedVectors(pa.table({model.sides.item: spelled}), *embed_items(model, ids, raw=raw))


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


def _queries(model: RetrievalModel, listed: InputRows) -> Iterator[NamedVectors]:
    side, seen = model.features.query_side, FirstSeen()
    for raw, encoded in listed.blocks(side):
        if time := side.past.timestamp:  # a vector is as of now, also for a row of an old log
            encoded = encoded.drop_columns(time).append_column(time, [np.full(len(encoded), np.nan)])
        keys = hashes_of(side, Batch.from_arrow(side, encoded), side.id_names + side.number_names)
        for own in in_parts(seen.places_in(keys), _QUERIES_AT_ONCE):
            yield NamedVectors(
                raw.take(own), *embed_queries(model, Batch.from_arrow(side, encoded.take(own)))
            )
