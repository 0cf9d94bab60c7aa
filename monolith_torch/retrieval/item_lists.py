"""Parsing the lists of items in `allowed`, `exclude` and `similar_to`."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from monolith_torch.data.dataset import Dataset
from monolith_torch.data.user_data import frame
from monolith_torch.errors import InputError
from monolith_torch.features import BadValueError, Features, Ragged, RawColumns, read_ids
from monolith_torch.features.columns.raw import show
from monolith_torch.features.columns.tabulation import to_column
from monolith_torch.retrieval.seen import SeenItems, pair_features


def item_ids(items: Any, name: str, features: Features) -> Ragged:
    """The ids of one item or a list of items, encoded as the model encodes them."""
    if isinstance(items, Mapping | Dataset) or getattr(items, "ndim", 1) > 1:
        raise InputError(f"{name} is a list of items, not a {type(items).__name__}")
    items = items.numpy(force=True) if hasattr(items, "detach") else items
    column = to_column(items if _is_list(items) else [items], True, None)
    columns = RawColumns(pa.table({name: column}), features.id_rules)
    ids = read_ids(columns, name)
    try:
        columns.raise_first()
    except BadValueError as error:
        raise InputError(f"{name}: {error.reason}") from None
    return ids


def as_log(exclude: Any, queries: Any, features: Features) -> Any:
    """Convert an `exclude` that is keyed by user to `SeenItems`. Lists by query position are unchanged."""
    import pandas as pd

    sides = features.sides
    assert sides is not None
    columns = {spec.name: spec.column for spec in features.column_specs}
    if isinstance(exclude, pd.Series) and exclude.index.name not in {columns.get(sides.user or ""), None}:
        raise InputError(f"exclude is indexed by {exclude.index.name!r}, which is not the user's column")
    if isinstance(exclude, pd.Series) and exclude.index.name is None:
        if not exclude.index.equals(
            queries.index if hasattr(queries, "iloc") else pd.RangeIndex(len(exclude))
        ):
            raise InputError("exclude has another index than the queries: give a list, or a dict by user")
    elif isinstance(exclude, Mapping | pd.Series):
        pair, users = pair_features(features), pd.Series(list(exclude.keys()), dtype=object)
        numbers, items = _flattened([each for _, each in exclude.items()])
        log = {columns[str(sides.user)]: users.take(numbers).tolist(), columns[sides.item]: items}
        exclude = frame(log, features=pair) if items else None
    elif isinstance(exclude, pd.DataFrame | pa.Table):
        exclude = frame(exclude, features=pair_features(features)) if len(exclude) else None
    return SeenItems.rows_in(exclude, features) if isinstance(exclude, Dataset) else exclude


def listed(exclude: Any, queries: int, features: Features) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a query's number and an id."""
    if exclude is None:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    if not _is_list(exclude) or isinstance(exclude, Mapping) or hasattr(exclude, "columns"):
        raise InputError(
            f"exclude has a list of items for each query, so it cannot be a {type(exclude).__name__}"
        )
    lists = exclude.to_pylist() if hasattr(exclude, "to_pylist") else list(exclude)
    if queries == 1 and not any(map(_is_list, lists)):
        lists = [lists]
    if len(lists) != queries:
        raise InputError(
            f"exclude has {len(lists):,} entries, and needs a list for each of {queries:,} queries"
        )
    numbers, items = _flattened(lists)
    found = item_ids(items, "exclude", features)
    return numbers[found.rows], found.ids


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _flattened(lists: list[Any]) -> tuple[np.ndarray, list[Any]]:
    """The number of each item's list, and the items. pandas has NaN for a list that is missing."""
    lists = [[] if each is None or (isinstance(each, float) and each != each) else each for each in lists]
    for number in (number for number, each in enumerate(lists) if not _is_list(each)):
        raise InputError(f"exclude[{number}] must be a list of items, not {show(lists[number])}")
    lists = [each.tolist() if hasattr(each, "tolist") else list(each) for each in lists]
    return np.repeat(np.arange(len(lists)), list(map(len, lists))), list(chain.from_iterable(lists))
