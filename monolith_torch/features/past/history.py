"""The `History` feature, and the layout of one event in 64-bit words."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from monolith_torch.features.buckets import Buckets, LogBuckets, QuantileBuckets
from monolith_torch.features.derived import DerivedSpec, Lookup
from monolith_torch.features.past.keyed import KeyedSpec
from monolith_torch.features.ragged import Ragged
from monolith_torch.features.specs import Id, Spec

if TYPE_CHECKING:
    from monolith_torch.features.pipeline import Features

MOST_EVENTS, MOST_IDS = 4096, 256
SINCE = "since"
MISSING = np.iinfo(np.int64).min
_TIMES = 2  # an event begins with when it became known, and when it happened


@dataclass(frozen=True)
class History(KeyedSpec):
    """The most recent events of each key, such as a user's last items, which the model stores itself.

    List it in `ids`. It needs a `timestamp`, and an example sees only events from strictly before its own
    time. Each field becomes a sequence named after the history and the field, such as `recent.item_id`.

    Args:
        name: The name of the history.
        key: An id feature with one id in each row, such as the user, or a list of such features.
        given: A binary label. Only the events in which it is 1 are kept.
        of: The id features, labels and numeric features to keep for each event. An id shares the embedding
            table of its own feature.
        length: The number of events that an example sees, from 1 to 4,096.
        since: Whether to add the time since each event as the field `since`.
        ids_per_event: The number of ids to keep from a bag, from 1 to 256.

    Raises:
        InputError: If an argument is invalid.
    """

    kind = "history"

    _: KW_ONLY
    of: tuple[str, ...]
    length: int = 50
    since: bool = True
    ids_per_event: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("of", self._names(self.of, "`of` must list the features and labels to keep, each once"))
        self._require(isinstance(self.since, bool), "since is true or false")
        self._require(not (self.since and SINCE in self.of), f"its field {SINCE!r} is the time: rename yours")
        for setting, most in (("length", MOST_EVENTS), ("ids_per_event", MOST_IDS)):
            value = getattr(self, setting)
            self._require(type(value) is int and 1 <= value <= most, f"{setting} is from 1 to {most:,}")


class EventField(NamedTuple):
    """The feature or label `source`, in some `words` of an event. The model knows it as `name`."""

    name: str
    source: str
    words: slice
    is_number: bool
    table: str


class EventLayout:
    def __init__(self, spec: History, features: "Features") -> None:
        self.spec, self.width, self.fields = spec, _TIMES, list[EventField]()
        for key in spec.keys:
            spec._require(_is_single(key, features), f"its key {key!r} must have one id in a row, not a bag")
        labels = dict(zip(features.labels, features.label_specs, strict=True))
        numbers = {each.name: each.size for each in features.numbers}
        for source in spec.of:
            known = ", ".join([*features.id_names, *numbers, *labels])
            spec._require(
                source in (*features.id_names, *numbers, *labels),
                f"`of` names {source!r}, and the features and labels are {known}",
            )
            spec._require(numbers.get(source, 1) == 1, f"it cannot keep the vector {source!r}: keep its key")
            is_bag = source in features.id_names and not _is_single(source, features)
            is_number = source in numbers or (
                source in labels and not (labels[source].is_binary or labels[source].classes)
            )
            words = slice(self.width, self.width + (spec.ids_per_event if is_bag else 1))
            name, self.width = f"{spec.name}.{source}", words.stop
            self.fields.append(EventField(name, source, words, is_number, features.tables.get(source, name)))
        self.since = f"{spec.name}.{SINCE}" if spec.since else None

    @cached_property
    def tables(self) -> dict[str, str]:
        """The table of each field, the time too."""
        return {field.name: field.table for field in self.fields} | (
            {self.since: self.since} if self.since else {}
        )

    def pack(self, rows: int, values_of: Callable[[str], Ragged | np.ndarray | None]) -> np.ndarray:
        """Pack events as float64 `[rows, width]`, with the times unset. An id is stored as raw bits."""
        words = np.empty((rows, self.width), np.int64)
        for field in self.fields:
            own, values = words[:, field.words], values_of(field.source)
            if isinstance(values, Ragged) and own.shape[1] == 1 and len(values.ids) == rows:
                own[:, 0] = values.ids
            elif isinstance(values, Ragged):
                places = np.arange(len(values.ids)) - values.offsets[values.rows]
                fits, own[:] = places < own.shape[1], MISSING
                own[values.rows[fits], places[fits]] = values.ids[fits]
            elif values is None:
                own[:] = MISSING
            else:
                # Minus zero has the bits of a missing value.
                is_missing, numbers = np.isnan(values), np.nan_to_num(values.astype(np.float64)) + 0.0
                own[:, 0] = np.where(
                    is_missing,
                    MISSING,
                    numbers.view(np.int64) if field.is_number else numbers.astype(np.int64),
                )
        return words.view(np.float64)


def _is_single(name: str, features: "Features") -> bool:
    """Whether a row has at most one id. What is no feature is a column of single ids."""

    def is_plain(spec: Spec) -> bool:
        return isinstance(spec, Id | Buckets | LogBuckets | QuantileBuckets)

    spec = next((each for each in features.ids if each.name == name), None)
    if not isinstance(spec, DerivedSpec):
        return spec is None or is_plain(spec)
    are_single = all(_is_single(each, features) for each in spec.inputs)
    return are_single and (not isinstance(spec, Lookup) or is_plain(spec.value))
