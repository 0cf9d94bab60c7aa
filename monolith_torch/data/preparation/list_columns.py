"""Turning an `Id` into a `Bag`, and a `Number` into a `Vector`, when its column holds lists."""

from typing import Any

import pyarrow as pa

from monolith_torch.features import Bag, Features, Id, Number, Vector
from monolith_torch.features.columns.lists import holds_printed_lists
from monolith_torch.features.columns.values import is_list, is_text, plain
from monolith_torch.features.columns.vectors import size_of
from monolith_torch.features.ragged import one_array


def single_columns(features: Features) -> list[str]:
    """Return the columns that `with_lists` would inspect."""
    specs: list[Any] = [*features.ids, *features.numbers]
    return list(dict.fromkeys(spec.column for spec in specs if _is_single(spec)))


def with_lists(features: Features, raw: pa.Table) -> Features:
    """Convert the features whose columns hold lists in `raw`, a sample that may lack some columns."""
    specs = (*features.ids, *features.numbers)
    changed = {s.name: new for s in specs if (new := as_list(s, raw, features.id_rules)) is not s}
    return features.replacing(lambda spec: changed.get(spec.name, spec)) if changed else features


def as_list(spec: Any, raw: pa.Table, id_rules: int) -> Any:
    if not _is_single(spec) or (place := raw.schema.get_field_index(spec.column)) < 0:
        return spec
    values = plain(one_array(raw.column(place)))
    if not (is_list(values.type) or (id_rules > 1 and is_text(values.type) and holds_printed_lists(values))):
        return spec
    if isinstance(spec, Id):
        return Bag(spec.name, spec.column, table=spec.table)
    return Vector(spec.name, spec.column, size=size) if (size := size_of(values)) else spec


def _is_single(spec: Any) -> bool:
    """Whether it can be converted. A spec with custom code or settings would lose them."""
    if isinstance(spec, Id):
        return type(spec).encode is Id.encode
    return type(spec) is Number and (spec.transform, spec.center, spec.scale) == ("none", 0, 1)
