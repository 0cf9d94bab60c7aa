"""Which features and labels have the same meaning in a new run as in an old one."""

import dataclasses
from typing import Any

import numpy as np

from monolith_torch.data.preparation.quantiles import is_unfitted
from monolith_torch.features import Features, History, Id, Lookup, QuantileBuckets, Statistic
from monolith_torch.features.derived import DerivedSpec
from monolith_torch.features.past.keyed import KeyedSpec
from monolith_torch.features.plain_form import to_plain
from monolith_torch.features.specs import Spec

# Settings that say how values are read or how many are kept, and not what they stand for.
_INCIDENTAL = {
    "name",
    "table",
    "decimals",
    "delimiter",
    "length",
    "padding",
    "path",
    "contents",
    "table_key",
    "smoothing",
    "since",
}


def names_in(features: Features) -> list[str]:
    return [*_specs(features), *features.labels]


def with_old_quantiles(features: Features, old: Features) -> Features:
    fitted = {(s.name, s.column, s.count): s.boundaries for s in old.ids if isinstance(s, QuantileBuckets)}

    def fill(spec: Any) -> Any:
        if not is_unfitted(spec):
            return spec
        return dataclasses.replace(spec, boundaries=fitted.get((spec.name, spec.column, spec.count)))

    return features.replacing(fill)


def redefined(old: Features, new: Features) -> set[str]:
    """The names that both runs use, but with different definitions."""
    before, after = _specs(old), _specs(new)
    return {
        name
        for name in set(names_in(old)) & set(names_in(new))
        if _meaning(name, old) != _meaning(name, new) or _has_other_vectors(before.get(name), after.get(name))
    }


def _specs(features: Features) -> dict[str, Spec]:
    """Every spec by name. The name of each field of a history maps to that history."""
    fields = {name: each.spec for each in features.past.layouts.values() for name in each.tables}
    return {spec.name: spec for spec in (*features.ids, *features.numbers, *features.past.specs)} | fields


def _meaning(name: str, features: Features) -> Any:
    if name in features.labels:
        label = features.label_specs[features.labels.index(name)]
        return {key: value for key, value in vars(label).items() if key not in ("weight", "optional")}
    spec = _specs(features)[name]
    inputs = (
        spec.inputs if isinstance(spec, DerivedSpec) else spec.keys if isinstance(spec, KeyedSpec) else []
    )
    read = [
        _meaning(each, features) if each in features.id_names else [_essence(to_plain(Id(each))), []]
        for each in inputs
    ]
    if isinstance(spec, Statistic) and spec.kind == "rate" and spec.of:
        read.append(_meaning(spec.of, features))
    if isinstance(spec, KeyedSpec) and spec.given:
        read.append(_meaning(spec.given, features))
    if isinstance(spec, History):
        read += [features.past.layouts[spec.name].width, *(_meaning(each, features) for each in spec.of)]
    return [_essence(to_plain(spec)), read]


def _essence(plain: dict[str, Any]) -> dict[str, Any]:
    essence = {key: value for key, value in plain.items() if key not in _INCIDENTAL}
    if essence["kind"] in ("bag", "sequence"):
        essence["kind"] = "id"
    return essence | ({"value": _essence(plain["value"])} if "value" in plain else {})


def _has_other_vectors(old: Spec | None, new: Spec | None) -> bool:
    """A side table may gain keys and mend a few. If most vectors differ, they come from another encoder."""
    if not (isinstance(old, Lookup) and isinstance(new, Lookup) and old.contents and new.contents):
        return False
    before, after = old.contents.values, new.contents.values
    if not (isinstance(before, np.ndarray) and isinstance(after, np.ndarray) and new.size > 1):
        return False
    _, rows_before, rows_after = np.intersect1d(old.contents.keys, new.contents.keys, True, True)
    sample = slice(None, None, len(rows_before) // 1000 + 1)
    before, after = before[rows_before[sample]], after[rows_after[sample]]
    moved = np.linalg.norm(after - before, axis=1) > 0.1 * np.linalg.norm(before, axis=1)
    return 2 * int(moved.sum()) > len(moved)
