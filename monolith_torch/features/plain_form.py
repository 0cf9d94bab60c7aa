"""Feature specs as plain dicts and lists: the form of a saved model, and of a Hydra config."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from monolith_torch.errors import InputError
from monolith_torch.features import subclasses
from monolith_torch.features.buckets import Buckets, LogBuckets, QuantileBuckets
from monolith_torch.features.derived import Cross, Lookup, SideTable
from monolith_torch.features.ragged import Ragged
from monolith_torch.features.specs import Bag, Id, Number, Sequence, Spec
from monolith_torch.features.statistics import Statistic

ID_KINDS: dict[str, type[Spec]] = {
    "id": Id,
    "bag": Bag,
    "sequence": Sequence,
    "buckets": Buckets,
    "log_buckets": LogBuckets,
    "quantile_buckets": QuantileBuckets,
    "cross": Cross,
    "lookup": Lookup,
}
NUMBER_KINDS: dict[str, type[Spec]] = {"number": Number}
STATISTIC_KINDS: dict[str, type[Spec]] = dict.fromkeys(("rate", "count", "sum"), Statistic)
_KIND_OF = {cls: kind for kind, cls in (ID_KINDS | NUMBER_KINDS).items()}


def to_plain(spec: Spec) -> dict[str, Any]:
    base = next((cls for cls in type(spec).__mro__ if cls in _KIND_OF or cls is Statistic), Spec)
    plain: dict[str, Any] = {"kind": _KIND_OF.get(base, "id")}
    for field in dataclasses.fields(base):
        value = getattr(spec, field.name)
        if isinstance(value, Spec):
            value = to_plain(value)
        elif isinstance(value, SideTable):
            value = value.digest
        plain[field.name] = list(value) if isinstance(value, tuple) else value
    return plain | subclasses.describe(spec, base)


def to_spec(
    entry: Any, kinds: Mapping[str, type[Spec]], arrays: Mapping[str, np.ndarray] | None = None
) -> Any:
    """A spec of one of `kinds` from a column's name, a dict or a spec. The first kind is the default."""
    if isinstance(entry, tuple(kinds.values())):
        return entry
    if not isinstance(entry, str | Mapping):
        raise InputError(
            f"{entry!r} is neither a column's name nor a feature of the kinds {', '.join(kinds)}"
        )
    settings: dict[str, Any] = {"name": entry} if isinstance(entry, str) else dict(entry)
    kind, subclass = settings.pop("kind", next(iter(kinds))), settings.pop(subclasses.KEY, None)
    if kind not in list(kinds):
        raise InputError(f"feature {entry!r}: kind is one of {', '.join(kinds)}")
    cls = kinds[kind]
    if cls is Statistic:
        settings["kind"] = kind
    if cls is Cross and isinstance(settings.get("of"), list | tuple):
        settings.setdefault("name", "_x_".join(map(str, settings["of"])))
    if isinstance(settings.get("value"), Mapping):
        settings["value"] = to_spec({"name": settings.get("name"), **settings["value"]}, ID_KINDS)
    _check_keys(entry, cls, settings)
    if isinstance(settings.get("table"), str):
        settings["table"] = _side_table(settings["name"], settings["table"], arrays or {})
    return cls(**settings) if subclass is None else subclasses.rebuild(cls(**settings), subclass)


def _check_keys(entry: Any, cls: type[Spec], settings: Mapping[str, Any]) -> None:
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}
    for key in settings:
        if key not in defaults:
            raise InputError(f"feature {entry!r}: no setting {key!r}; there are {', '.join(defaults)}")
    for key, default in defaults.items():
        if default is dataclasses.MISSING and key not in settings:
            raise InputError(f"feature {entry!r} needs the setting {key!r}")


def _side_table(name: str, digest: str, arrays: Mapping[str, np.ndarray]) -> SideTable:
    parts = [arrays.get(f"{name}.{part}", ()) for part in ("keys", "ids", "offsets")]
    keys, ids, offsets = (np.array(part, np.int64) for part in parts)
    table = SideTable(keys, Ragged(ids, offsets))
    if table.digest != digest:
        raise InputError(
            f"feature {name!r}: its saved side table is missing or changed (a file goes in `path`)"
        )
    return table
