"""From the actions of a request to the fields that label its example.

What is known of a request is a set of observations, so neither their order nor a repeat can matter.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from monolith_torch.data.kafka.records import Record
from monolith_torch.errors import InputError
from monolith_torch.features import Label
from monolith_torch.features.columns.raw import RawColumns, show
from monolith_torch.features.columns.revisions import revision_columns
from monolith_torch.features.columns.tabulation import tabulate
from monolith_torch.features.labels import check_labels, encode_labels
from monolith_torch.features.pipeline import Labels
from monolith_torch.streaming.label_columns import LabelColumn, label_columns

# (action, whether a label lists its value, time, repr(value), action_id, value). Of two, the greater is the
# last. The value is None where the action says that it is missing. A plain tuple, which `marshal` can spill.
Observation = tuple[str, bool, float, str, str, Any]

_RESERVED = ("request_id", "timestamp", "negative_rate", "label_delay", *revision_columns(()))
# So that a sum still fits a float32, and an example a broker's message.
LARGEST_VALUE, _MOST_CHARACTERS = 1e30, 256
# `fsum` is exact, and so the same in any order.
_COMBINERS: dict[str, Callable[[list[Any]], Any]] = {
    "sum": math.fsum,
    "max": max,
    "last": lambda values: values[-1],
}


class Labeller:
    """`combine` and `no_action` are those of `join`."""

    def __init__(
        self,
        labels: Labels,
        combine: Mapping[str, str] | None = None,
        no_action: Mapping[str, Any] | None = None,
    ) -> None:
        entries = [labels] if isinstance(labels, str | Mapping | Label) else list(labels)
        self.labels = tuple(map(Label.of, entries))
        self.columns = {column.name: column for column in label_columns(self.labels)}
        names = {label.name for label in self.labels}
        if not 0 < len(names) == len(entries) or not self.columns.keys().isdisjoint(_RESERVED):
            raise InputError(f"labels={entries}: name each action that is a label once, as in [click]")
        check_labels(self.labels)
        columns = self.columns.values()
        self.combine = {c.name: "last" if c.is_flag or c.choices else "sum" for c in columns}
        self.no_action = {c.name: c.nothing for c in columns}
        for column, way in self._of_values("combine", combine):
            if way not in (ways := ["last"] if column.choices else list(_COMBINERS)):
                raise InputError(f"combine.{column.name}={way} must be {' or '.join(ways)}")
            self.combine[column.name] = way
        for column, value in self._of_values("no_action", no_action):
            (self.no_action[column.name],), _, faults = _read(column, [value])
            if value is not None and faults:
                raise InputError(f"no_action.{column.name}: {faults[0]}")
        for column in columns:
            if self.no_action[column.name] is None and not _is_optional(column):
                raise InputError(f"no_action.{column.name} must be a value, since its label is not optional")

    def observe(
        self, actions: Mapping[int, Record], times: Sequence[float]
    ) -> tuple[dict[int, Observation], dict[int, str]]:
        """By row: what each action that fills a column says, or what is wrong with it."""
        observations: dict[int, Observation] = {}
        faults, valued = {}, defaultdict(list)
        for row, action in actions.items():
            if (column := self.columns.get(name := action["action"])) is None:
                continue
            if _says_missing(action) and not _is_optional(column):
                faults[row] = f"it says that {name!r} is missing, and that label is not optional"
            elif _says_missing(action):
                observations[row] = (name, False, 0.0, "", "", None)
            elif column.is_flag:
                observations[row] = (name, True, 0.0, "1", "", 1)
            else:
                valued[name].append(row)
        for name, rows in valued.items():
            values, listed, reasons = _read(self.columns[name], [actions[row].get("value") for row in rows])
            for place, (row, value) in enumerate(zip(rows, values, strict=True)):
                if place in reasons:
                    faults[row] = reasons[place]
                else:
                    id = str(actions[row].get("action_id"))
                    observations[row] = (name, listed[place], times[row], repr(value), id, value)
        return observations, faults

    def why_ignored(self, action: Record) -> str:
        return f"{action['action'][:60]!r} is not one of labels={list(self.columns)}"

    def fields(self, observations: Collection[Observation]) -> Record:
        """The value of each column, for a request with these observations."""
        known: dict[str, list[Any]] = {}
        for name, *_, value in sorted(observations):
            known.setdefault(name, []).extend([] if value is None else [value])
        return self.no_action | {
            name: _COMBINERS[self.combine[name]](values) if values else None for name, values in known.items()
        }

    def are_positive(self, examples: Sequence[Record]) -> np.ndarray:
        return self.have_positives(tabulate(list(examples), self.columns, (), {}))

    def have_positives(self, examples: pa.Table) -> np.ndarray:
        """Whether a binary label is 1, read as training reads it, which then gives the example weight 1."""
        targets = encode_labels(self.labels, RawColumns(examples))
        flags = [targets[label.name] == 1 for label in self.labels if label.is_binary]
        return np.any([np.zeros(len(examples), bool), *flags], axis=0)

    def samples(self, actions: Iterable[Record] = ()) -> list[Record]:
        """Sample records from which a schema can infer each column's type, given well-formed `actions`."""
        typical = {name: c.choices[0] if c.choices else c.nothing for name, c in self.columns.items()}
        chosen = {name for name, column in self.columns.items() if column.choices}
        seen = [{a["action"]: a["value"]} for a in actions if a["action"] in chosen and not _says_missing(a)]
        return [typical, self.no_action, *seen]

    def _of_values(self, setting: str, given: Mapping[str, Any] | None) -> Iterator[tuple[LabelColumn, Any]]:
        valued = [name for name, column in self.columns.items() if not column.is_flag]
        for name, value in (given or {}).items():
            if name not in valued:
                raise InputError(f"{setting} names {name!r}, and the actions with a value are {valued}")
            yield self.columns[name], value


def _says_missing(action: Record) -> bool:
    # A CSV file gives text.
    return action.get("missing") in (True, "true", "True")


def _is_optional(column: LabelColumn) -> bool:
    return all(label.optional for label in column.labels)


def _read(column: LabelColumn, given: list[Any]) -> tuple[list[Any], list[bool], dict[int, str]]:
    """The values, whether a label lists each, and the reason for each that is bad."""
    raw = RawColumns(tabulate({column.name: given}, [column.name], (), {}))
    read = column.read(raw)
    faults = {place: reason.replace("column", "the value of", 1) for place, reason in raw.reasons().items()}
    for place, value in enumerate(read):
        if value is None:
            faults.setdefault(place, f"{column.name!r} needs a value, not {show(given[place])}")
        elif not column.choices and abs(value) > LARGEST_VALUE:
            faults[place] = f"the value of {column.name!r} is past {LARGEST_VALUE:g}"
        elif len(str(value)) > _MOST_CHARACTERS:
            faults[place] = f"the value of {column.name!r} has over {_MOST_CHARACTERS} characters"
    if not column.choices:
        return read, [True] * len(read), faults
    # As they came: among values of several types, each would have become text.
    return given, column.are_listed(raw).tolist(), faults
