"""Feature specs as plain dicts and lists: the form of a saved model, and of a Hydra config."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from monolith_torch.errors import InputError
from monolith_torch.features import subclasses
from monolith_torch.features.derived import READING_OPTIONS, Cross, Lookup, gives_numbers
from monolith_torch.features.past.history import History
from monolith_torch.features.past.statistics import BOUNDARIES, Statistic
from monolith_torch.features.side_table import SideTable
from monolith_torch.features.specs import KINDS, ColumnSpec, Id, IdSpec, Number, NumberSpec, Spec, is_built_in

_BASES: dict[str, tuple[type[Spec], ...]] = {
    "ids": (IdSpec, History),
    "numbers": (NumberSpec, Lookup),
    "value": (IdSpec, NumberSpec),
    "statistics": (Statistic,),
}
_OPTIONAL = ("table", "padding", "given", "half_life")


def to_plain(spec: Spec) -> dict[str, Any]:
    """Convert a spec to a dict. A user's subclass is stored as its built-in base plus what it adds."""
    base = next(cls for cls in type(spec).__mro__ if is_built_in(cls) and cls is not ColumnSpec)
    plain: dict[str, Any] = {"kind": vars(base).get("kind", "number" if gives_numbers(spec) else "id")}
    # A side table is saved with the model, so how its file was read is of no further use.
    unsaved = READING_OPTIONS if base is Lookup else ()
    for field in dataclasses.fields(base):
        value = getattr(spec, field.name)
        if isinstance(value, Spec):
            value = to_plain(value)
        elif isinstance(value, SideTable):
            value = value.digest
        if field.name not in unsaved and (value is not None or field.name not in _OPTIONAL):
            plain[field.name] = list(value) if isinstance(value, tuple) else value
    return plain | subclasses.describe(spec, base)


def to_spec(entry: Any, section: str, arrays: Mapping[str, np.ndarray] | None = None) -> Any:
    """A spec from a column's name, a dict or a spec. `section` says where it stands: a key of `_BASES`."""
    kinds = _kinds(section)
    if isinstance(entry, str | Mapping):
        entry = _from_settings(entry, kinds, section, arrays or {})
    if not isinstance(entry, _BASES[section]):
        raise InputError(
            f"{entry!r} is neither a column's name nor a feature of the kinds {', '.join(kinds)}"
        )
    if section == "numbers" and isinstance(entry, Lookup) and not gives_numbers(entry):
        if entry.contents or type(entry.value) is not Id:
            raise InputError(f"feature {entry.name!r} is in `numbers`, so its value is a number or a vector")
        return dataclasses.replace(entry, value=Number(entry.value.name, entry.value.column))
    return entry


def _kinds(section: str) -> dict[str, type[Spec]]:
    """Return the kinds that `section` allows. The first is the default."""
    own = {kind: cls for kind, cls in KINDS.items() if issubclass(cls, _BASES[section])}
    return own | dict.fromkeys(BOUNDARIES, Statistic) if section == "statistics" else own


def _from_settings(
    entry: str | Mapping[str, Any],
    kinds: Mapping[str, type[Spec]],
    section: str,
    arrays: Mapping[str, np.ndarray],
) -> Spec:
    settings: dict[str, Any] = {"name": entry} if isinstance(entry, str) else dict(entry)
    kind, subclass = settings.pop("kind", next(iter(kinds))), settings.pop(subclasses.KEY, None)
    if kind not in list(kinds):
        raise InputError(
            f"feature {entry!r}: kind is one of {', '.join(kinds)}. For one of your own, import its class "
            "first: on the command line, data.imports=MODULE"
        )
    cls = kinds[kind]
    if cls is Statistic:
        settings["kind"] = kind
    if issubclass(cls, Cross) and isinstance(settings.get("of"), list | tuple):
        settings.setdefault("name", "_x_".join(map(str, settings["of"])))
    _check_keys(entry, cls, settings)
    if issubclass(cls, Lookup):
        _read_lookup(settings, section, arrays)
    return cls(**settings) if subclass is None else subclasses.rebuild(cls(**settings), subclass)


def _check_keys(entry: Any, cls: type[Spec], settings: Mapping[str, Any]) -> None:
    fields = {field.name: field for field in dataclasses.fields(cls)}
    for key in settings:
        if key not in fields:
            raise InputError(f"feature {entry!r}: no setting {key!r}; there are {', '.join(fields)}")
    for key, field in fields.items():
        if field.default is field.default_factory is dataclasses.MISSING and key not in settings:
            raise InputError(f"feature {entry!r} needs the setting {key!r}")


def _read_lookup(settings: dict[str, Any], section: str, arrays: Mapping[str, np.ndarray]) -> None:
    name = settings["name"]
    if isinstance(value := settings.get("value"), Mapping):
        settings["value"] = to_spec({"name": name, **value}, section if section == "numbers" else "value")
    # Format 1 has the digest under `table`.
    if "contents" not in settings and re.fullmatch("[0-9a-f]{64}", str(settings.get("table"))):
        settings["contents"] = settings.pop("table")
    if (digest := settings.get("contents")) is not None:
        own = {key.rpartition(".")[2]: arrays[key] for key in arrays if key.rpartition(".")[0] == name}
        settings["contents"] = SideTable.from_arrays(own)
        if settings["contents"].digest != digest:
            raise InputError(
                f"feature {name!r}: its saved side table is missing or changed (a file goes in `path`)"
            )
