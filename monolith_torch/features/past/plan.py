"""The histories and statistics of a set of features, and the columns and features that they need."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.times import read_times
from monolith_torch.features.columns.values import LABEL_DELAY, read_label_delays, read_numbers
from monolith_torch.features.derived import DerivedSpec
from monolith_torch.features.past.given import GivenHistory, given_name
from monolith_torch.features.past.history import EventLayout
from monolith_torch.features.past.keyed import KeyedSpec
from monolith_torch.features.past.statistics import amount_name

if TYPE_CHECKING:
    from monolith_torch.features.pipeline import Features

_NOTHING = "no id"  # for a history of labels alone, since features cannot be empty


class PastPlan:
    """Validates histories and statistics against the other features. It is false if there are none."""

    def __init__(self, features: "Features") -> None:
        self.features = features
        self.specs: tuple[KeyedSpec, ...] = (*features.statistics, *features.histories)
        flags = [label.name for label in features.label_specs if label.is_binary]
        for spec in self.specs:
            for key in spec.keys:
                spec._require(key in features.id_names, f"its key {key!r} is not one of {features.id_names}")
            spec._require(spec.given in (None, *flags), f"given={spec.given!r} must name a binary label")
            spec._require(
                features.timestamp is not None or not spec.is_timed,
                "it needs the time of each event: name that column in `timestamp`. For rows that are in "
                "order and have no time, use their row numbers",
            )
        self.layouts = {spec.name: EventLayout(spec, features) for spec in features.histories}

    def __bool__(self) -> bool:
        return bool(self.specs)

    @cached_property
    def tables(self) -> dict[str, str]:
        """The table of each statistic's buckets, and of each field of a history."""
        fields = {name: table for each in self.layouts.values() for name, table in each.tables.items()}
        return {spec.name: spec.name for spec in self.features.statistics} | fields

    @cached_property
    def names(self) -> list[str]:
        fields = [name for each in self.layouts.values() for name in each.tables]
        return [*(spec.name for spec in self.specs), *fields]

    @cached_property
    def timestamp(self) -> str | None:
        """The column in which a request may give its time, or None if the time makes no difference."""
        is_timed = any(spec.is_timed or self.features.delay for spec in self.specs)
        return self.features.timestamp if is_timed else None

    @cached_property
    def given(self) -> dict[str, GivenHistory]:
        return {name: GivenHistory(each, self.narrowed(each.spec.of)) for name, each in self.layouts.items()}

    def optional_columns(self, labelled: bool) -> list[str]:
        own = [column for given in self.given.values() for column in given.columns]
        return [*own, *filter(None, [self.timestamp]), *([LABEL_DELAY] if labelled and self else [])]

    def check_request(self, data: Any, reader: "Features") -> None:
        """Raise for a supplied history in the wrong form, which would otherwise be silently ignored."""
        if not self.given:
            return
        readable = reader.readable_columns()
        for record in data if isinstance(data, list | tuple) else [data]:
            for name in record.keys() if isinstance(record, Mapping) or hasattr(record, "iloc") else ():
                if given := self.given.get(str(name).partition(".")[0]):
                    given.check(name, record[name], readable)

    def encode(self, columns: RawColumns, labelled: bool) -> dict[str, pa.Array]:
        """Encode the extra columns that histories and statistics need. A request with no time gets NaN."""
        features, floats = self.features, {}
        if labelled and self:
            for name in features.amounts:
                floats[amount_name(name)] = np.nan_to_num(read_numbers(columns, name)).astype(np.float32)
            floats[LABEL_DELAY] = read_label_delays(columns)
        if self.timestamp and not labelled:
            times = np.full(len(columns), np.nan)
            if self.timestamp in columns:
                times = read_times(columns, self.timestamp, features.time_format, optional=True)
            floats[self.timestamp] = times
        given = {given_name(name): each.encode(columns) for name, each in self.given.items()}
        return {name: pa.array(values) for name, values in floats.items()} | given

    @cached_property
    def recorded(self) -> "Features":
        """The features that are needed to record an event, which may be far fewer than an example's."""
        features = self.features
        names = [name for spec in self.specs for name in (*spec.keys, *self._fields(spec))]
        narrow = self.narrowed([*names, *features.labels])
        return dataclasses.replace(narrow, statistics=features.statistics, histories=features.histories)

    def narrowed(self, names: Iterable[str]) -> "Features":
        """Return only the named features and labels, with their inputs and the timestamp."""
        features, kept = self.features, set(names)
        for spec in (*features.numbers, *reversed(features.ids)):
            kept |= set(spec.inputs) if spec.name in kept and isinstance(spec, DerivedSpec) else set()
        for label in reversed(features.label_specs):
            kept |= {label.given} if label.name in kept and label.given else set()
        ids = [spec for spec in features.ids if spec.name in kept]
        numbers = [spec for spec in features.numbers if spec.name in kept]
        return type(features)(
            [dataclasses.replace(spec, table=None) for spec in ids] or [_NOTHING][: not numbers],
            numbers,
            [dataclasses.replace(label, weight=1) for label in features.label_specs if label.name in kept],
            features.timestamp,
            time_format=features.time_format,
            id_rules=features.id_rules,
        )

    def _fields(self, spec: KeyedSpec) -> Collection[str]:
        return self.layouts[spec.name].spec.of if spec.name in self.layouts else ()
