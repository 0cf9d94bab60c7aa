"""Validation of a set of features as a whole, beyond what each spec checks of itself."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from monolith_torch.errors import InputError
from monolith_torch.features.columns.raw import ID_RULES
from monolith_torch.features.columns.times import check_time_format
from monolith_torch.features.derived import DerivedSpec
from monolith_torch.features.labels import check_labels
from monolith_torch.features.past.statistics import Statistic
from monolith_torch.features.plain_form import to_spec

if TYPE_CHECKING:
    from monolith_torch.features.pipeline import Features


def to_statistic(features: "Features", entry: Any) -> Statistic:
    spec = to_spec(entry, "statistics")
    if spec.kind == "rate" and set(spec.keys) <= set(features.id_names):  # the plan names a wrong key
        spec = dataclasses.replace(spec, of=spec.of or next(iter(features.labels), None))
        if spec.of not in features.labels:
            raise InputError(f"feature {spec.name!r}: {spec.of!r} is not one of the labels {features.labels}")
        spec.check_label(features.label_specs[features.labels.index(spec.of)])
    return spec


def check_features(features: "Features", reserved: Iterable[str]) -> None:
    if not features.ids and not features.numbers:
        raise InputError("there are no features: name at least one column in `ids` or `numbers`")
    if features.id_rules not in range(1, ID_RULES + 1):
        raise InputError(f"id_rules is from 1 to {ID_RULES} in this version, not {features.id_rules!r}")
    check_time_format(features.time_format)
    if features.time_format and not features.timestamp:
        raise InputError("time_format needs a column to read: name it in `timestamp`")
    if features.delay and not features.timestamp:
        raise InputError("delay needs the time of each event: name that column in `timestamp`")
    for key in ("timestamp", "weight", "group"):
        if not isinstance(column := getattr(features, key), str | None):
            raise InputError(f"the {key} is a column, named by text, not {column!r}")
    targets = [*features.labels, *filter(None, [features.timestamp])]
    names = [*features.id_names, *features.number_names, *([] if features.whole else features.past.names)]
    for name, count in Counter([*names, *targets, *reserved]).items():
        if count > 1:
            raise InputError(f"the name {name!r} is taken twice: give one feature a `name` and a `column`")
    check_labels(features.label_specs)
    for label in features.label_specs:
        if label.column in features.columns:
            what = "" if label.column == label.name else f"the column {label.column!r} of "
            raise InputError(
                f"{what}the label {label.name!r} is also read by a feature, which would leak the label"
            )
    for place, spec in enumerate(features.ids):
        if isinstance(spec, DerivedSpec) and (later := set(spec.inputs) & set(features.id_names[place:])):
            raise InputError(f"feature {spec.name!r} must be listed after {min(later)!r}, which it reads")
        table = spec.table or spec.name
        if table in names and features.tables.get(table) != table:
            raise InputError(f"feature {spec.name!r}: {table!r} has no table of its own to share")
