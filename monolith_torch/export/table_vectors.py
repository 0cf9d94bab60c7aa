"""The embeddings of one table."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from torch import nn

from monolith_torch.checkpoint.saved_model import original
from monolith_torch.errors import InputError
from monolith_torch.export.wanted import FirstSeen, InputRows, NamedVectors, catalogue_items, in_parts
from monolith_torch.features import Bag, Features, Id, Lookup, Ragged, RawColumns, to_ids
from monolith_torch.features.specs import spelled_ids
from monolith_torch.models.retrieval.base import RetrievalModel
from monolith_torch.nn.lookup.collisions import collide
from monolith_torch.nn.model_tables import rows_in
from monolith_torch.nn.rows import Rows
from monolith_torch.serving.predictor import Predictor
from monolith_torch.table.config import EXACT
from monolith_torch.table.store import TableIds

# The hash of a text is as small as this once in 30,000 times, so ids that all are must be integers.
_LARGEST_PLAIN_ID = 2**48


def tables_of(model: nn.Module) -> dict[str, tuple[Rows, str]]:
    """Each embedding table's module and its name there. Catalogues and histories hold no embeddings."""
    return {
        rows.keys[name]: (rows, name)
        for rows in rows_in(model)
        for name, config in rows.configs.items()
        if config.group != EXACT
    }


def read_rows(rows: Rows, table: str, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The whole row of each id, and whether it has one. In a hashed table that is a sum of rows."""
    config = rows.configs[table]
    keys = collide(ids, config) if config.hashing else ids[:, None]
    [pulled] = rows.store.pull([TableIds.of(rows.keys[table], keys.flatten())], False)
    are_known = np.count_nonzero(pulled.found.reshape(keys.shape), axis=1) > 0
    return pulled.rows.reshape(*keys.shape, config.dim).sum(axis=1), are_known


def table_vectors(predictor: Predictor, table: str, listed: InputRows | None) -> Iterator[NamedVectors]:
    model, features = original(predictor.model), predictor.features
    tables = tables_of(model)
    # A feature's name will do for that of the table that it shares.
    if (key := table if table in tables else features.tables.get(table)) not in tables:
        raise InputError(f"there is no table {table!r}; the model has {', '.join(tables) or 'none'}")
    rows, name = tables[key]
    config = rows.configs[name]
    if listed:
        named = _listed_ids(listed, _readers(features, table, config.features), features)
    elif isinstance(model, RetrievalModel) and name == model.item_table:
        named = catalogue_items(model.catalogue)
    else:
        ids = np.sort(rows.store.ids(key))
        if config.hashing or (len(ids) and max(-int(ids[0]), int(ids[-1])) > _LARGEST_PLAIN_ID):
            raise InputError(
                f"the table {table!r} keeps hashes of its ids, or integers as large, and not their spelling: "
                "list them in input=FILE, such as the training log"
            )
        named = ((pa.array(part), part) for part in in_parts(ids))
    # First-order weights follow the embedding in a row. They are all that a linear model has.
    width = config.segments[0].dim if config.segments[0].name == "vector" else config.dim
    for spelled, ids in named:
        values, are_known = read_rows(rows, name, ids)
        yield NamedVectors(pa.table({table: spelled}), values[:, :width], are_known)


def _readers(features: Features, table: str, names: Sequence[str]) -> list[Id | Bag]:
    """The features whose columns hold the table's ids, the one that the user named first."""
    specs = {spec.name: spec.value if isinstance(spec, Lookup) else spec for spec in features.ids}
    own: list[Any] = [specs[name] for name in (table, *names) if name in specs]
    if not own and table not in features.past.tables:  # a module of the user's that names no feature
        return [Id(table)]
    if not (plain := [spec for spec in own if type(spec).encode is Id.encode or isinstance(spec, Bag)]):
        raise InputError(
            f"the ids of {table!r} are computed from the data, so no column of a file lists them"
        )
    lookups = (spec for spec in (*features.ids, *features.numbers) if isinstance(spec, Lookup))
    columns = {spec.column for spec in plain}
    plain += [Id(each.table_key) for each in lookups if each.key in names and each.table_key not in columns]
    # All items of a list are wanted, and not only the last of a sequence.
    return [Bag(e.column, delimiter=e.delimiter) if isinstance(e, Bag) else e for e in plain]


def _listed_ids(
    listed: InputRows, readers: list[Id | Bag], features: Features
) -> Iterator[tuple[pa.Array, np.ndarray]]:
    alone = {spec: Features([spec], id_rules=features.id_rules) for spec in readers}
    by_column = {spec.column: spec for spec in readers}.values()
    present = [spec for spec in by_column if listed.has(spec.column, alone[spec])] or readers[:1]
    seen = FirstSeen()
    for spec in present:
        for raw, encoded in listed.blocks(alone[spec]):
            found = Ragged.from_arrow(encoded[spec.name])
            if isinstance(spec, Id) and len(present) == 1:
                spelled = raw[spec.column].take(found.rows)
            else:  # as text, which suits every column
                spelled = spelled_ids(spec, RawColumns(raw, features.id_rules))
                spelled = None if spelled is None else spelled.take(to_ids(spelled).rows)
                if spelled is None or len(spelled) != len(found.ids):
                    raise InputError(f"column {spec.column!r} must list its ids as text or integers")
            places = seen.places_in(found.ids)
            yield spelled.take(places), found.ids[places]
