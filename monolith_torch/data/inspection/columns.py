"""The type and summary statistics of one column, gathered chunk by chunk in bounded memory."""

import re
import warnings
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.data.sampling import scramble
from monolith_torch.errors import InputError
from monolith_torch.features import RawColumns, read_bags
from monolith_torch.features.columns.ids import exact_limit, hash_text
from monolith_torch.features.columns.lists import holds_printed_lists
from monolith_torch.features.columns.times import check_time_format, likely_formats, read_times
from monolith_torch.features.columns.values import LARGEST, is_list, is_text, parse_numbers, plain, to_mask
from monolith_torch.features.columns.vectors import read_vectors, size_of
from monolith_torch.features.ragged import one_array

FLAG, INTEGER, NUMBER, TIME, TEXT, LIST, VECTOR, OTHER, EMPTY = (
    *("0 or 1", "integer", "number", "time", "text", "list", "vector", "other", "empty"),
)
_NUMERIC = [FLAG, INTEGER, NUMBER]
_HASHES = 1 << 16  # this many smallest hashes estimate the distinct count to 0.4%
_FEW = 20
_NUMERAL = r"^\s*-?\d+(\.\d{3})*(,\d+)?\s*$"
_TIME_NAMES = r"(time|stamp|date|day|hour|_at|\bts|_ts)(_\w?s)?$"


class ColumnSummary:
    def __init__(self, name: str, rows_before: int) -> None:
        self.name, self.kind, self.missing = name, EMPTY, rows_before
        self.low, self.high, self.example = np.inf, -np.inf, ""
        self.time_formats: list[str | None] = []  # all that have read every value so far
        self.counts: dict[str, int] = {}  # of its values, while they are few
        self._are_numerals, self._has_comma = True, False
        self._hashes = np.empty(0, np.uint64)

    @property
    def is_exact(self) -> bool:
        return len(self._hashes) < _HASHES

    @property
    def distinct(self) -> int:
        return len(self._hashes) if self.is_exact else round((_HASHES - 1) * 2**64 / int(self._hashes[-1]))

    @property
    def is_unread_number(self) -> bool:
        """Whether it is text only for want of `decimal` or `thousands`."""
        return self.kind == TEXT and self._are_numerals and self._has_comma

    def add(self, column: pa.ChunkedArray) -> None:
        values = plain(one_array(column))
        is_there = to_mask(pc.invert(values.is_null(nan_is_null=True)))
        is_there = to_mask(pc.greater(pc.binary_length(values), 0)) if is_text(values.type) else is_there
        numbers, unreadable = parse_numbers(values)
        if not unreadable.any():
            is_there &= ~np.isnan(numbers)
        self.missing += int((~is_there).sum())
        if not is_there.any():
            return
        values, numbers = values.filter(is_there), numbers[is_there]
        if self.kind == EMPTY:
            self.example = str(values[0].as_py())
            self.time_formats = self._formats_to_try(values, numbers)
        times = {each: _times(values, each) for each in self.time_formats}
        self.time_formats = [each for each in self.time_formats if times[each] is not None]
        kind = TIME if self.time_formats else _kind(values, numbers, bool(unreadable.any()))
        self.kind = _common(self.kind, kind)
        if self._are_numerals and is_text(values.type):
            self._are_numerals = bool(_match(values, _NUMERAL).all())
            self._has_comma |= bool(_match(values, ",").any())
        if self.kind == TIME:
            numbers = np.asarray(times[self.time_formats[0]])
        if self.kind in (TIME, *_NUMERIC):
            self.low, self.high = min(self.low, numbers.min()), max(self.high, numbers.max())
        self._count(values)

    def _count(self, values: pa.Array) -> None:
        if self.kind in (VECTOR, OTHER):
            return
        if is_nested := self.kind == LIST or pa.types.is_nested(values.type):
            ids = read_bags(RawColumns(pa.table({"ids": values})), "ids").ids
        else:
            values = values if is_text(values.type) else values.cast(pa.large_string())
            ids = hash_text(values).ids
        hashes = scramble(ids, 0).view(np.uint64)
        self._hashes = np.union1d(
            self._hashes, hashes if self.is_exact else hashes[hashes < self._hashes[-1]]
        )[:_HASHES]
        for each in (
            pc.value_counts(values).to_pylist()
            if not is_nested and self.kind == TEXT and self.distinct <= _FEW
            else ()
        ):
            self.counts[str(each["values"])] = self.counts.get(str(each["values"]), 0) + each["counts"]

    def _formats_to_try(self, values: pa.Array, numbers: np.ndarray) -> list[str | None]:
        """None stands for unix time and ISO 8601. A numeric column needs a name that suggests a time."""
        from pandas.tseries.api import guess_datetime_format

        if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
            return [None]
        if not np.isnan(numbers).any():
            name = self.name.lower().partition(":")[0].strip()
            if not re.search(_TIME_NAMES, name) or (seconds := _times(values, None)) is None:
                return []
            unix: list[str | None] = [None] if seconds.min() > 1e8 else []
            return [*likely_formats(seconds)] or unix
        if (
            not is_text(values.type)
            or not any(map(str.isdigit, self.example))
            or len(self.example) not in range(6, 50)
        ):
            return []
        guesses: list[str | None] = [None] if self.example[4] in "-/" else []
        for is_day_first in (False, True) if _times(values[:1], None) is None else ():
            with warnings.catch_warnings(action="ignore"), suppress(InputError, ValueError):
                if guess := guess_datetime_format(self.example, dayfirst=is_day_first):
                    # pandas takes 9:05 AM for the hour 9 of 24.
                    check_time_format(guess := guess.replace("%H", "%I") if "%p" in guess else guess)
                    guesses.append(guess)
        return list(dict.fromkeys(guesses))


def _match(values: pa.Array, pattern: str) -> np.ndarray:
    return to_mask(pc.match_substring_regex(values, pattern))


def _times(values: pa.Array, time_format: str | None) -> np.ndarray | None:
    seconds = read_times(columns := RawColumns(pa.table({"time": values})), "time", time_format)
    return None if columns.has_faults else seconds


def _kind(values: pa.Array, numbers: np.ndarray, has_words: bool) -> str:
    if is_list(values.type) or (is_text(values.type) and holds_printed_lists(values)):
        read_bags(columns := RawColumns(pa.table({"ids": values})), "ids")
        read_vectors(as_vectors := RawColumns(columns.raw), "ids", max(1, size_of(values)))
        return LIST if not columns.has_faults else OTHER if as_vectors.has_faults else VECTOR
    if pa.types.is_nested(values.type) or (
        not has_words and not (np.abs(numbers) <= LARGEST).all() and not is_text(values.type)
    ):
        return OTHER
    if has_words or not np.isfinite(numbers).all():
        return TEXT
    if pa.types.is_floating(values.type) and np.abs(numbers).max() >= exact_limit(
        values.type.to_pandas_dtype()
    ):
        return NUMBER
    if is_text(values.type) and (numbers % 1 == 0).all() and _match(values, r"^0\d").any():
        return TEXT  # as an id, 0196 is not 196
    return FLAG if np.isin(numbers, (0, 1)).all() else INTEGER if (numbers % 1 == 0).all() else NUMBER


def _common(one: str, other: str) -> str:
    if one in (EMPTY, other):
        return other
    if {one, other} <= {*_NUMERIC}:
        return max(one, other, key=_NUMERIC.index)
    return VECTOR if {one, other} == {LIST, VECTOR} else OTHER if OTHER in (one, other) else TEXT
