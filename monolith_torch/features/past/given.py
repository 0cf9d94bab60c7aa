"""A history that a row supplies itself: a list for each column, oldest first, as in `recent.item`."""

import dataclasses
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.errors import InputError
from monolith_torch.features.columns.lists import lengths_of, singleton_lists, split_text
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.times import read_times
from monolith_torch.features.columns.values import is_list, is_text, plain, to_mask
from monolith_torch.features.columns.vectors import ANY_DELIMITER
from monolith_torch.features.encoded import encode_features, stack_numbers
from monolith_torch.features.labels import encode_labels
from monolith_torch.features.past.history import EventLayout
from monolith_torch.features.ragged import Ragged, offsets_of

if TYPE_CHECKING:
    from monolith_torch.features.pipeline import Features

_DELIMITER = "|"


def given_name(history: str) -> str:
    """Name the encoded column. A row's list is empty for no history, or else a 0 and its events' words."""
    return f"given:{history}"


class GivenHistory:
    """Encodes supplied histories. `fields` are an event's features, which read the lists' items as rows."""

    def __init__(self, layout: EventLayout, fields: "Features") -> None:
        self._layout, self._fields = layout, fields
        is_read = not set(fields.labels).issuperset(layout.spec.of)
        read = [*(fields.columns if is_read else ()), *(label.column for label in fields.label_specs)]
        self.columns = {f"{layout.spec.name}.{name}": name for name in (*read, str(fields.timestamp))}

    @cached_property
    def id_columns(self) -> set[str]:
        return {name for name, column in self.columns.items() if column in self._fields.id_columns}

    @cached_property
    def delimiters(self) -> dict[str, str]:
        return {name: _DELIMITER if name in self.id_columns else ANY_DELIMITER for name in self.columns}

    def check(self, name: str, value: Any, known: Collection[str]) -> None:
        """Validate a request's field that is named after the history. `known` has all readable columns."""
        history = self._layout.spec.name
        for each in _fields_in(name, value) if name == history else [name]:
            is_root = each != history and any(column.startswith(f"{each}.") for column in known)
            if each not in known and not is_root:
                listed = ", ".join(self.columns)
                raise InputError(f"{each!r} is not part of a history, which has a list for any of {listed}")

    def encode(self, columns: RawColumns) -> pa.Array:
        lists = {name: _as_lists(columns, name) for name in self.columns if name in columns}
        has, lengths = np.zeros(len(columns), bool), np.zeros(len(columns), np.int64)
        for own in lists.values():
            has, lengths = has | to_mask(own.is_valid()), np.maximum(lengths, lengths_of(own))
        if not has.any():
            return Ragged(np.empty(0, np.int64), np.zeros(len(columns) + 1, np.int64)).to_arrow()
        kept, items = np.minimum(lengths, self._layout.spec.length), {}
        for name, own in lists.items():
            is_whole = lengths_of(own) == lengths
            reason = "a history's lists have an item for each event, and this one has too few: {}"
            columns.reject(name, ~is_whole & to_mask(own.is_valid()), reason, own)
            places = np.repeat(lengths_of(own).cumsum() - kept.cumsum(), kept) + np.arange(kept.sum())
            items[name] = pc.list_flatten(own).take(pa.array(places, mask=~is_whole.repeat(kept)))
        words, offsets = self._events(items, columns, offsets_of(kept)), offsets_of(kept) * self._layout.width
        marked = np.insert(words.view(np.int64).ravel(), offsets[:-1][has], 0)
        return Ragged(marked, offsets + offsets_of(has)).to_arrow()

    def _events(self, items: dict[str, pa.Array], rows: RawColumns, groups: np.ndarray) -> np.ndarray:
        fields, count = self._fields, int(groups[-1])
        raw = dict.fromkeys(fields.labelled_columns, pa.nulls(count))
        raw |= {self.columns[name]: values for name, values in items.items()}
        columns = RawColumns(pa.table(raw), fields.id_rules)
        encoded = pa.table(encode_features(columns, fields.ids, fields.numbers, fields.sequences))
        values: dict[str, Ragged | np.ndarray] = {**columns.ids}
        brought = {self.columns[name] for name in items}
        for spec in fields.numbers:
            if brought.issuperset(read.column for read in spec.reads()):
                values[spec.name] = stack_numbers(encoded, {spec.name: slice(0, 1)})[:, 0]
        values |= encode_labels([dataclasses.replace(s, optional=True) for s in fields.label_specs], columns)
        events = self._layout.pack(count, values.get)
        events[:, :2] = read_times(columns, str(fields.timestamp), fields.time_format, optional=True)[:, None]
        is_earlier = np.append(False, events[1:, 1] < events[:-1, 1])[:count]
        is_earlier[groups[:-1][groups[:-1] < count]] = False
        time = str(fields.timestamp)
        columns.reject(
            time,
            is_earlier,
            "a history is written oldest first, and {} comes after a later time",
            columns.column(time),
        )
        rows.adopt_faults(columns, f"{self._layout.spec.name}.", groups)
        return events


def _fields_in(name: str, value: Any) -> set[str]:
    """Return the dotted field names in an object or a column of them. Any other list gives the bare name."""
    values = value if hasattr(value, "dtype") or isinstance(value, list | tuple) else [value]
    fields = {f"{name}.{key}" for each in values if isinstance(each, Mapping) for key in each}
    is_bare = any(
        isinstance(each, list | tuple | np.ndarray)
        or (isinstance(each, str) and _DELIMITER in each)
        or (isinstance(value, list | tuple) and not isinstance(each, Mapping | None))
        for each in values
    )
    return fields | ({name} if is_bare or (not len(values) and isinstance(value, list)) else set())


def _as_lists(columns: RawColumns, name: str) -> pa.Array:
    values = plain(columns.column(name))
    if is_text(values.type):
        lists, _ = split_text(values, _DELIMITER)
        # An empty cell is a missing value, and "[]" a history with no events.
        is_printed = to_mask(pc.match_substring_regex(values, r"^\s*\[\s*\]\s*$"))
        lists = pc.if_else(is_printed, pa.scalar([], lists.type), lists)
        return pc.if_else(to_mask(pc.equal(pc.binary_length(values), 0)), None, lists)
    return values if is_list(values.type) else singleton_lists(values)
