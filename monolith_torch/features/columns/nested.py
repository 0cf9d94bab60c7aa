"""Fields within objects. `user.geo.city` is a column of that name or, failing that, a field of `user`."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.features.columns.lists import lengths_of
from monolith_torch.features.columns.raw import match_columns
from monolith_torch.features.columns.values import is_list, is_text, plain
from monolith_torch.features.ragged import offsets_of

_ABSENT, _NO_OBJECT = object(), object()


@dataclass(frozen=True)
class NotAnObject:
    """A cell that should have held JSON. It becomes the fault of its row."""

    text: str | bytes | None


def roots_of(name: str) -> list[str]:
    """List the prefixes of a dotted name, longest first.

    >>> roots_of("user.geo.city")
    ['user.geo', 'user']
    """
    return [name[:place] for place in range(len(name) - 2, 0, -1) if name[place] == "."]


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
    """Return the field at `path` of a Python value, or None. A list of objects gives a list."""
    return _given(_find(value, path))


def fields_of(values: Iterable[Any], path: str) -> list[Any] | None:
    """Return the field at `path` of each value, or None if there are objects and none has the field."""
    found = [_find(value, path) for value in values]
    return None if _combined(found) is _ABSENT else list(map(_given, found))


def _find(value: Any, path: str) -> Any:
    if isinstance(value, list | tuple | np.ndarray):
        return _combined([_find(each, path) for each in value])
    if not isinstance(value, Mapping):
        return value if isinstance(value, NotAnObject) else _NO_OBJECT if value is None else _ABSENT
    if path in value:
        return value[path]
    root = next((root for root in roots_of(path) if root in value), None)
    return _ABSENT if root is None else _find(value[root], path[len(root) + 1 :])


def _combined(found: list[Any]) -> Any:
    if all(each is _NO_OBJECT or each is _ABSENT for each in found):
        return _ABSENT if any(each is _ABSENT for each in found) else _NO_OBJECT
    return list(map(_given, found))


def _given(found: Any) -> Any:
    return None if found is _ABSENT or found is _NO_OBJECT else found


def arrow_field(values: pa.Array, path: str) -> pa.Array | list[Any] | None:
    """Extract a field from structs, maps, lists of those or JSON text. None if the type lacks it."""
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
        found = fields_of(map(_object, values.to_pylist()), path)
        return pa.nulls(len(values)) if found is None else found
    return values if pa.types.is_null(values.type) else None


def _object(text: str | bytes | None) -> Any:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text or "null"), dict | list | None):
            return value
    return NotAnObject(text)
