"""Features made of other features: crosses, and lookups in a side table."""

import dataclasses
import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from monolith_torch.features.columns.ids import read_ids
from monolith_torch.features.columns.raw import ID_RULES, RawColumns
from monolith_torch.features.columns.tabulation import tabulate
from monolith_torch.features.encoded import encode_numbers
from monolith_torch.features.ragged import Ragged, offsets_of
from monolith_torch.features.side_table import SideTable
from monolith_torch.features.specs import ColumnSpec, Id, IdSpec, NumberSpec, Spec, delimiters, id_columns

# Two long bags cross into millions of ids, so one row could take all the memory there is.
MAX_CROSSED_IDS = 10_000
READING_OPTIONS = (
    *("names", "delimiter", "quote", "escape", "skip_rows", "encoding"),
    *("decimal", "thousands", "units", "missing", "skip_bad_rows"),
)


def _option(default: Any = None) -> Any:
    return field(default=default, compare=False, repr=False)


@dataclass(frozen=True)
class DerivedSpec(IdSpec):
    """Each name in `inputs` is an earlier id feature or, failing that, a column of single ids."""

    @property
    @abstractmethod
    def inputs(self) -> tuple[str, ...]: ...

    def reads(self) -> tuple[ColumnSpec, ...]:
        return tuple(map(Id, self.inputs))

    def _read_inputs(self, columns: RawColumns) -> list[Ragged]:
        return [columns.ids[name] if name in columns.ids else read_ids(columns, name) for name in self.inputs]


@dataclass(frozen=True)
class Cross(DerivedSpec):
    """A feature cross, with one id for each combination of the ids of two or more features.

    A row has no id if any part is missing. A row with more than 10,000 combinations is rejected.

    Args:
        name: The name of the feature.
        of: The names of the parts. Each is an id feature listed earlier, or else a column of single ids.
        table: The embedding table for its ids, by default `name`. Features that name the same table share
            their embeddings.

    Raises:
        InputError: If an argument is invalid.
    """

    kind = "cross"

    of: tuple[str, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        named = isinstance(self.of, list | tuple) and all(isinstance(name, str) for name in self.of)
        self._require(named and len(self.of) >= 2, "`of` must list the names of two or more features")
        self._set("of", tuple(self.of))

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.of

    def encode(self, columns: RawColumns) -> Ragged:
        left, *others = self._read_inputs(columns)
        for right in others:
            lengths = left.lengths * right.lengths
            too_many = lengths > MAX_CROSSED_IDS
            reason = f"the cross has {{}} ids, and the limit is {MAX_CROSSED_IDS}: shorten its bags"
            columns.reject(self.name, too_many, reason, pa.array(lengths))
            left = crossed(left, right, np.where(too_many, 0, lengths))
        return left


def crossed(left: Ragged, right: Ragged, lengths: np.ndarray) -> Ragged:
    """Hash each pair of ids in a row. `lengths` is each row's number of pairs, or 0 to skip the row."""
    from monolith_torch.kernels.hashing.crosses import cross

    offsets = offsets_of(lengths)
    ids = np.empty(offsets[-1], np.int64)
    # Copies, because Numba would compile once more for each mix of read-only arrays.
    cross(left.ids.copy(), left.offsets, right.ids.copy(), right.offsets, ids, offsets)
    return Ragged(ids, offsets)


@dataclass(frozen=True)
class Lookup(DerivedSpec):
    """A feature joined from a side table by a key, such as the genres of a movie.

    A data set reads the side table from `path`, and `filled` takes one from memory. The contents are saved
    with the model, so serving needs no file. An unknown key gives no ids. If `value` is a `Number` or a
    `Vector`, the lookup is numeric: it gives the mean over the row's known keys, or zeros.

    The arguments from `names` on are the parsing options of `mt.data.files`. Where they are not given,
    numbers are parsed as in the main data, whose encoding, delimiter and quoting are tried as a fallback.

    Args:
        name: The name of the feature.
        table: The embedding table for its ids, by default `name`. Features that name the same table share
            their embeddings.
        key: The id feature to look up. It is listed earlier, or else is a column of single ids.
        path: The file, folder or glob of the side table, in any format that `mt.data.files` reads.
        table_key: The side table's column of keys, by default `key`. Its values must not repeat.
        value: The side table's column to read, by default `name`, or a feature of its columns such as
            `Bag("genres")`.
        contents: The loaded side table. A data set or `filled` sets it.
        names: The column names, for a file that has no header.
        delimiter: The text between the fields of a line.
        quote: The character that encloses a field, or None if quotes are plain text.
        escape: The character that escapes a quote inside a field.
        skip_rows: The number of lines to skip at the start of each file.
        encoding: The text encoding of the file.
        decimal: The decimal separator in numbers.
        thousands: The thousands separator in numbers.
        units: Units to strip from numbers.
        missing: Texts that stand for a missing value.
        skip_bad_rows: Whether to skip malformed rows instead of raising an error.

    Raises:
        InputError: If an argument is invalid.
    """

    kind = "lookup"

    _: KW_ONLY
    key: str
    path: str | None = field(default=None, compare=False)
    table_key: str = ""
    value: Any = None
    contents: SideTable | None = field(default=None, repr=False)
    names: Sequence[str] | None = _option()
    delimiter: str | None = _option()
    quote: str | None = _option("auto")
    escape: str | None = _option()
    skip_rows: int | None = _option()
    encoding: str | None = _option()
    decimal: str | None = _option()
    thousands: str | None = _option()
    units: Sequence[str] | None = _option()
    missing: Sequence[str] | None = _option()
    skip_bad_rows: bool | None = _option()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("path", self.path and os.fspath(self.path))
        self._set("table_key", self.table_key or self.key)
        self._require(isinstance(self.key, str) and isinstance(self.table_key, str), "keys are named by text")
        if isinstance(self.value, str | None):
            self._set("value", Id(self.value or self.name))
        is_plain = isinstance(self.value, IdSpec | NumberSpec) and not isinstance(self.value, DerivedSpec)
        self._require(is_plain, "`value` must be a column's name, or a feature that reads columns")
        self._require(not (self.table and gives_numbers(self)), "numbers have no `table`")
        self._require(not getattr(self.value, "table", None), "`table` goes on the lookup, not on its value")

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.key,)

    @property
    def size(self) -> int:
        """The number of floats for each row, if the lookup is numeric."""
        return self.value.size

    @property
    def side_columns(self) -> tuple[ColumnSpec, ...]:
        """The specs that read the side table's key and value columns."""
        return (Id(self.table_key), *self.value.reads())

    @property
    def reading_options(self) -> dict[str, Any]:
        """The parsing options that the user has set."""
        options = (each for each in dataclasses.fields(Lookup) if each.name in READING_OPTIONS)
        return {e.name: getattr(self, e.name) for e in options if getattr(self, e.name) != e.default}

    def sequence_length(self, earlier: Mapping[str, int]) -> int | None:
        return earlier.get(self.key) or self.value.sequence_length({})

    def filled(self, table: Any, id_rules: int = ID_RULES) -> "Lookup":
        """Return a copy of this feature that holds a side table from memory.

        Args:
            table: A DataFrame, an Arrow table, a mapping of columns or a list of records.
            id_rules: The version of the rules that turn text into ids. It must match `Features.id_rules`.

        Returns:
            The lookup with its `contents` set.

        Raises:
            InputError: If a column is absent, a value is bad, a key repeats or the table has no keys.
        """
        read = self.side_columns
        raw = tabulate(table, [spec.column for spec in read], id_columns(read), delimiters(read))
        columns = RawColumns(raw, id_rules)
        keys = read_ids(columns, self.table_key)
        values = encode_numbers(self.value, columns) if gives_numbers(self) else self.value.encode(columns)
        order = np.argsort(keys.ids, kind="stable")
        sorted_keys, rows = keys.ids[order], np.flatnonzero(keys.lengths)[order]
        repeated = np.zeros(len(columns), bool)
        repeated[rows[1:][sorted_keys[1:] == sorted_keys[:-1]]] = True
        columns.reject(
            self.table_key, repeated, "the key {} has an earlier row", columns.column(self.table_key)
        )
        columns.raise_first()
        self._require(len(rows) > 0, "its side table has no keys")
        kept = values.take(rows) if isinstance(values, Ragged) else values[rows]
        return dataclasses.replace(self, contents=SideTable(sorted_keys, kept))

    def encode(self, columns: RawColumns) -> Any:
        self._require(self.contents is not None, "its side table is not read yet: give it to a data set")
        assert self.contents is not None
        (keys,) = self._read_inputs(columns)
        if gives_numbers(self):
            return self.contents.mean_of(keys)
        found = self.contents.ids_of(keys.ids)
        if keys.positions is not None:
            found = dataclasses.replace(found, positions=np.repeat(keys.positions, found.lengths))
        elif self.value.sequence_length({}):
            found = found.with_positions()
        return found.merged(keys.offsets)


def gives_numbers(spec: Spec) -> bool:
    return isinstance(spec.value if isinstance(spec, Lookup) else spec, NumberSpec)
