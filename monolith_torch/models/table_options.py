"""A model's `table` argument: options for all tables and, under "per_feature", for single features."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from monolith_torch.errors import InputError
from monolith_torch.table.config import Segment, TableConfig

TableOptions = Mapping[str, Any] | None

_SET_BY_THE_MODEL = ("name", "dim", "features", "segments")
_OPTIONS = [field.name for field in dataclasses.fields(TableConfig) if field.name not in _SET_BY_THE_MODEL]


class TablePlan:
    """Resolves the options by table. A feature's options apply to its whole table, except for `mode`."""

    def __init__(
        self, options: TableOptions, tables: Mapping[str, str], histories: Sequence[str] = ()
    ) -> None:
        self._tables, self._shared = tables, dict(options or {})
        self._own: Mapping[str, Mapping[str, Any]] = self._shared.pop("per_feature", None) or {}
        names = list(dict.fromkeys([*tables, *tables.values(), *histories]))
        _check_keys(self._shared, _OPTIONS)
        for name, own in self._own.items():
            if name not in names:
                known = ", ".join(names) or "none"
                raise InputError(f"table.per_feature names {name!r}, and the id features are {known}")
            _check_keys(own, [*_OPTIONS, "dim"])

    def options(self, feature: str) -> dict[str, Any]:
        table = self._tables.get(feature, feature)
        # A table that is not named after a feature has options for all its features.
        of_table = {} if table in self._tables else self._own.get(table, {})
        return {**self._shared, **of_table, **self._own.get(feature, {})}

    def configs(
        self, dim: int | None, without_vectors: Collection[str], more: Sequence[Segment]
    ) -> list[TableConfig]:
        """A row is an embedding, of size `dim` unless its table sets another, then the `more` segments."""
        members: dict[str, list[str]] = {}
        for feature, table in self._tables.items():
            members.setdefault(table, []).append(feature)
        configs = []
        for table, features in members.items():
            options = self._agreed(table, features)
            own_dim = options.pop("dim", dim)
            init = {key: options.pop(key) for key in ("init", "init_scale") if key in options}
            has_vector = dim is not None and not all(name in without_vectors for name in features)
            try:
                vector = [Segment("vector", own_dim, **init)] if has_vector else []
            except InputError as error:
                raise InputError(f"table {table!r}: {error}") from None
            configs.append(TableConfig(table, features=features, segments=[*vector, *more], **options))
        return configs

    def _agreed(self, table: str, features: Sequence[str]) -> dict[str, Any]:
        agreed: dict[str, Any] = {}
        for name in [table, *features]:
            for key, value in self._own.get(name, {}).items():
                if agreed.setdefault(key, value) != value and key != "mode":
                    raise InputError(
                        f"{' and '.join(features)} share the table {table!r}, which cannot have both "
                        f"{key}={agreed[key]!r} and {key}={value!r}"
                    )
        return self._shared | agreed


def _check_keys(options: Any, known: Sequence[str]) -> None:
    if not isinstance(options, Mapping):
        raise InputError(f"table.per_feature holds a mapping of options for each feature, not {options!r}")
    if unknown := [key for key in options if key not in known]:
        raise InputError(f"a table has no option {unknown[0]!r}; there are {', '.join(known)}")
