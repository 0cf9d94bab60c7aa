"""Fields within objects. `user.geo.city` is a column of that name or, failing that, a field of `user`."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.errors import InputError
from monolith_torch.features.columns.lists import lengths_of
from monolith_torch.features.columns.raw import match_columns, show
from monolith_torch.features.columns.values import is_list, is_text, plain
from monolith_torch.features.ragged import offsets_of

ABSENT = object()


def roots_of(name: str) -> list[str]:
    """
    >>> roots_of("user.geo.city")
    ['user.geo', 'user']
    """
    return (
        [name[:place] for place in range(len(name) - 2, 0, -1) if name[place] == "."] if "." in name else []
    )


def find_nested(names: Iterable[str], wanted: Iterable[str]) -> dict[str, tuple[str, str]]:
    """For each wanted column that is not among `names`, the one that it may lie in, and its path there."""
    if not (dotted := [name for name in wanted if "." in name]):
        return {}
    names, nested = list(names), {}
    for name in (name for name in dotted if not match_columns(names, [name])):
        for root in roots_of(name):
            if found := match_columns(names, [root]):
                nested[name] = found[root], name[len(root) + 1 :]
                break
    return nested


def field_of(value: Any, path: str) -> Any:
    """Of a Python value, or `ABSENT`. A list of objects gives a list."""
    if isinstance(value, list | tuple | np.ndarray):
        found = [field_of(each, path) for each in value]
        has_none = len(found) > 0 and all(each is ABSENT for each in found)
        return ABSENT if has_none else [None if each is ABSENT else each for each in found]
    if not isinstance(value, Mapping):
        return ABSENT
    if path in value:
        return value[path]
    root = next((root for root in roots_of(path) if root in value), None)
    return ABSENT if root is None else field_of(value[root], path[len(root) + 1 :])


def fields_of(values: Iterable[Any], path: str) -> list[Any] | None:
    """Null where a value lacks it, and None if all do."""
    found = [field_of(value, path) for value in values]
    return None if all(each is ABSENT for each in found) else [None if e is ABSENT else e for e in found]


def arrow_field(values: pa.Array, path: str) -> pa.Array | list[Any] | None:
    """Of structs, maps, lists of those, or JSON text. None if the type has no such field."""
    values = plain(values)
    if pa.types.is_map(values.type):
        return pc.map_lookup(values, pa.scalar(path), "last") if is_text(values.type.key_type) else None
    if is_list(values.type):
        items = arrow_field(pc.list_flatten(values), path)
        is_arrow = isinstance(items, pa.Array)
        return pa.LargeListArray.from_arrays(offsets_of(lengths_of(values)), items) if is_arrow else None
    if pa.types.is_struct(values.type):
        root = next((root for root in (path, *roots_of(path)) if root in values.type.names), None)
        if root is None:
            return None
        inner = pc.struct_field(values, [values.type.names.index(root)])
        return inner if root == path else arrow_field(inner, path[len(root) + 1 :])
    if is_text(values.type):
        return fields_of((_object(text, path) for text in values.to_pylist()), path) or pa.nulls(len(values))
    return values if pa.types.is_null(values.type) else None


def _object(text: str | bytes | None, path: str) -> Any:
    try:
        if isinstance(value := json.loads(text or "null"), dict | list | None):
            return value
    except (ValueError, RecursionError):
        pass
    raise InputError(f"{show(text)} is not a JSON object, and so has no field {path!r}")
