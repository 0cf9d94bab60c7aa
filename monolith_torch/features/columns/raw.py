"""A raw table while it is being encoded: its columns, and what is wrong with its rows."""

import dataclasses
import functools
import re
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from monolith_torch.errors import InputError
from monolith_torch.features.ragged import Ragged, one_array

# If some Python values cannot be converted to Arrow, their column becomes a struct of the value and the
# reason. A bad record is then one bad row, and does not fail its whole batch.
FLAWED_FIELDS = ["value", "flaw"]

# The version of the rules that turn text into ids. Version 1 hashes text without normalizing it, and does
# not parse a list that was printed into a cell.
ID_RULES = 2

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 60


class BadValueError(InputError):
    """An `InputError` for one value that cannot be read. Its arguments are also its attributes.

    Args:
        column: The name of the column.
        row: The index of the row, from 0. The message counts rows from 1.
        reason: What is wrong with the value.
    """

    def __init__(self, column: str, row: int, reason: str) -> None:
        super().__init__(column, row, reason)
        self.column, self.row, self.reason = column, row, reason
        self.remedy = ""  # advice that a file reader appends to the message

    def __str__(self) -> str:
        return f"row {self.row + 1}, column {self.column!r}: {self.reason}"


def show(value: object) -> str:
    """A value for a one-line message."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return "an empty value" if value is None or (isinstance(value, str) and not value) else _brief.repr(value)


def escape_braces(text: str) -> str:
    """Make text safe to put in a `reason`, which is a format string."""
    return text.replace("{", "{{").replace("}", "}}")


def _is_flawed(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and kind.names == FLAWED_FIELDS


def without_flaws(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Unwrap a column of `FLAWED_FIELDS` to its plain values, if no flawed row is left."""
    if _is_flawed(column.type):
        values, flaws = column.flatten()
        return values if flaws.null_count == len(flaws) else column
    return column


def match_columns(names: Iterable[str], wanted: Iterable[str]) -> dict[str, str]:
    """Map each wanted column to the one of `names` that matches it, ignoring case, spaces and underscores.

    An exact match takes precedence.

    >>> match_columns([" UserId", "Price"], ["user_id", "price", "click"])
    {'user_id': ' UserId', 'price': 'Price'}
    """
    names, wanted = list(names), list(wanted)
    matches = {}
    for name in wanted:
        found = [other for other in names if other == name] or [
            other for other in names if other not in wanted and _folded(other) == _folded(name)
        ]
        if len(found) > 1:
            raise InputError(f"column {name!r} could be any of {found}: rename all but one")
        if found:
            matches[name] = found[0]
    return matches


@functools.lru_cache(4096)
def _folded(name: object) -> str:
    return re.sub(r"[\s_]", "", str(name)).casefold()


def no_such_column(name: str, names: Iterable[str]) -> str:
    names = list(names)
    listed = ", ".join(map(_brief.repr, names[:50])) + (", ..." if len(names) > 50 else "")
    return f"no column {name!r} (found {listed or 'none'})"


@dataclass(frozen=True)
class _Fault:
    column: str
    rows: np.ndarray
    # A format with one field, for the value that `values` holds for each of the rows.
    reason: str
    values: pa.Array | None

    def error(self, index: int) -> BadValueError:
        reason = self.reason.format(show(self.values[index].as_py())) if self.values else self.reason
        return BadValueError(self.column, int(self.rows[index]), reason)


class RawColumns:
    """The raw rows that a feature's `encode` reads. `len(columns)` is the number of rows.

    Readers record bad values with `reject` and continue, so one pass finds all the bad rows. The pipeline
    then raises an error or drops those rows.

    Args:
        raw: The raw columns.
        id_rules: The version of the rules that turn text into ids.
    """

    def __init__(self, raw: pa.Table, id_rules: int = ID_RULES) -> None:
        self.raw, self.id_rules = raw, id_rules
        self.ids: dict[str, Ragged] = {}
        self._faults: list[_Fault] = []

    def __len__(self) -> int:
        return len(self.raw)

    def __contains__(self, name: str) -> bool:
        return bool(self.raw.schema.get_all_field_indices(name))

    def column(self, name: str) -> pa.Array:
        """Return one raw column.

        Args:
            name: The name of the column. A custom feature must declare it in `reads`.

        Returns:
            An Arrow array with a value for each row. Its type depends on the source: CSV gives text.

        Raises:
            InputError: If no column, or more than one, has this name.
        """
        places = self.raw.schema.get_all_field_indices(name)
        if not places:
            raise InputError(no_such_column(name, self.raw.column_names))
        if len(places) > 1:
            raise InputError(f"{len(places)} columns are named {name!r}")
        values = one_array(self.raw.column(places[0]))
        if _is_flawed(values.type):
            values, flaws = values.flatten()
            for row in np.flatnonzero(flaws.is_valid().to_numpy(zero_copy_only=False)):
                self._faults.append(_Fault(name, np.array([row]), flaws[row].as_py(), None))
        return values

    def reject(
        self, name: str, bad: np.ndarray, reason: str, values: pa.Array, groups: np.ndarray | None = None
    ) -> None:
        """Mark rows as bad. This does not raise an error itself.

        Args:
            name: The column to name in the message.
            bad: A boolean NumPy array, as long as `values`, that is true for each bad value.
            reason: The message, in which `{}` stands for the value.
            values: The values, as an Arrow array.
            groups: If `values` holds the flattened items of lists, the offsets of each row's list, of shape
                `[rows + 1]`.
        """
        if bad.any():
            places = np.flatnonzero(bad)
            rows = places if groups is None else np.searchsorted(groups, places, side="right") - 1
            self._faults.append(_Fault(name, rows, reason, values.take(places)))

    def adopt_faults(self, items: "RawColumns", prefix: str, groups: np.ndarray) -> None:
        """Add the faults of `items`, the flattened lists of these rows, whose offsets are `groups`."""
        for fault in items._faults:
            rows = np.searchsorted(groups, fault.rows, side="right") - 1
            self._faults.append(dataclasses.replace(fault, column=prefix + fault.column, rows=rows))

    @property
    def has_faults(self) -> bool:
        return bool(self._faults)

    def raise_first(self) -> None:
        if self._faults:
            raise min(self._faults, key=lambda fault: fault.rows[0]).error(0)

    def reasons(self) -> dict[int, str]:
        """Return the first fault of each bad row, by row index and in order."""
        reasons: dict[int, str] = {}
        for fault in self._faults:
            for index, row in enumerate(fault.rows.tolist()):
                if row not in reasons:
                    reasons[row] = f"column {fault.column!r}: {fault.error(index).reason}"
        return dict(sorted(reasons.items()))
