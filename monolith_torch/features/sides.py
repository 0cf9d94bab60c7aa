"""For retrieval: which features describe the item, and which describe the query."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from monolith_torch.errors import InputError
from monolith_torch.features.derived import DerivedSpec
from monolith_torch.features.specs import Id

if TYPE_CHECKING:
    from monolith_torch.features.pipeline import Features

ITEM_NAMES = r"item|product|movie|article|song|track|video|book|sku|asin|news|game|artist"
USER_NAMES = r"user|customer|visitor|session|member|reviewer|client|account|buyer"
_RESULT_COLUMNS = ("query", "rank", "score")


@dataclass(frozen=True)
class Sides:
    """`item_features` are the item's other features. `positives` is a label, or None to use every row."""

    item: str
    item_features: tuple[str, ...]
    user: str | None
    positives: str | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "item_features", tuple(self.item_features))

    def to_plain(self) -> dict[str, Any]:
        return vars(self) | {"item_features": list(self.item_features)}

    def item_side(self, features: "Features") -> "Features":
        return _only(features, {self.item, *self.item_features})

    def query_side(self, features: "Features") -> "Features":
        names = {*features.id_names, *features.number_names} - {self.item, *self.item_features}
        return _only(features, names, features if features.past else None)


def find_sides(
    features: "Features", item: str | None, item_features: Sequence[str], user: str | None, label: str | None
) -> Sides:
    """Assign features to sides. One computed only from the item's columns, like a lookup, is the item's."""
    if not hasattr(features, "ids"):
        raise InputError(f"a model takes features, such as `data.features`, not {type(features).__name__}")
    item_features = [item_features] if isinstance(item_features, str) else item_features
    specs: dict[str, Any] = {spec.name: spec for spec in (*features.ids, *features.numbers)}
    plain = [name for name, spec in specs.items() if type(spec) is Id]
    item = item or only_one_named(plain, ITEM_NAMES)
    if item not in plain:
        said = (
            "name the feature to recommend in `item` (model.item=...)" if item is None else f"item={item!r}"
        )
        raise InputError(
            f"{said}: it must be one of the plain ids, {', '.join(plain) or 'and there are none'}"
        )
    if item in _RESULT_COLUMNS:
        raise InputError(f"recommendations have a column {item!r} of their own: give the item another `name`")
    statistics = [spec.name for spec in features.statistics]
    if unknown := [name for name in item_features if name not in specs and name not in statistics]:
        raise InputError(f"item_features names {unknown[0]!r}, and the features are {', '.join(specs)}")
    reads = {name: _columns(name, specs) for name in specs}
    columns = {column for name in (item, *item_features) for column in reads.get(name, ())}
    for name, read in reads.items():
        if read & columns and read - columns:
            raise InputError(
                f"feature {name!r} reads the item's {min(read & columns)!r} and the query's "
                f"{min(read - columns)!r}, but each tower sees one side alone: leave it to a ranking model"
            )
    own = [name for name, read in reads.items() if read & columns]
    for name in own:
        if others := [each for each in _inputs(specs[name]) if each in specs and each not in own]:
            raise InputError(f"the item's feature {name!r} is made from {others[0]!r}: list that one too")
    for spec in features.past.specs:
        if (sides := {key in own for key in spec.keys}) != {False} and (len(sides) > 1 or spec.is_timed):
            raise InputError(
                f"feature {spec.name!r} would make an item's embedding depend on the query or the time: "
                "leave it to a ranking model"
            )
    if len(own) == len(specs):
        raise InputError("all the features are the item's: a query needs one too, such as the user")
    asking = [name for name in plain if name not in own and features.tables[name] != features.tables[item]]
    user = _user(asking, user, features.group, specs)
    return Sides(item, tuple(name for name in own if name != item), user, _positives(features, label))


def only_one_named(names: Collection[str], pattern: str) -> str | None:
    """Return the one name that matches `pattern`, or None if there are none or several.

    >>> only_one_named(["item_price", "ItemId", "user.id"], ITEM_NAMES)
    'ItemId'
    """
    found = [name for name in names if re.fullmatch(rf"({pattern})[ _.]?(id|key)?(:\w+)?", name, re.I)]
    return found[0] if len(found) == 1 else None


def _user(plain: Sequence[str], given: str | None, group: str | None, specs: dict[str, Any]) -> str | None:
    if given is not None and given not in plain:
        raise InputError(
            f"user={given!r} must be a plain id of the query: {', '.join(plain) or 'it has none'}"
        )
    grouped = next((name for name in plain if specs[name].column == group), None)
    user = given or only_one_named(plain, USER_NAMES) or grouped
    if user is None and len(plain) > 1:
        raise InputError(f"name the user's feature in `user` (model.user=...): one of {', '.join(plain)}")
    return user or next(iter(plain), None)


def _positives(features: "Features", label: str | None) -> str | None:
    flags = [spec.name for spec in features.label_specs if spec.is_binary]
    if label in flags or (label is None and not features.labels):
        return label
    if label is None and len(flags) == 1:
        return flags[0]
    if not flags:
        raise InputError(
            "retrieval learns from the rows in which a binary label is 1, or from all rows if the data has "
            "no label. Leave the labels out, or make one with at_least or one_of"
        )
    raise InputError(
        f"set `label` to the label whose positives the model learns from: one of {', '.join(flags)}"
    )


def _inputs(spec: Any) -> Sequence[str]:
    return spec.inputs if isinstance(spec, DerivedSpec) else ()


def _columns(name: str, specs: dict[str, Any]) -> set[str]:
    if not (inputs := _inputs(specs[name])):
        return {read.column for read in specs[name].reads()}
    return {column for each in inputs for column in (_columns(each, specs) if each in specs else [each])}


def _only(features: "Features", names: Collection[str], whole: "Features | None" = None) -> "Features":
    ids, numbers = ([s for s in specs if s.name in names] for specs in (features.ids, features.numbers))
    return type(features)(ids, numbers, id_rules=features.id_rules, whole=whole)
