"""Features made of other features: crosses, and lookups in a side table."""

import dataclasses
import hashlib
import os
from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from monolith_torch.features.columns.ids import read_ids
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.tabulation import tabulate
from monolith_torch.features.ragged import Ragged, offsets_of
from monolith_torch.features.specs import Bag, ColumnSpec, Id, IdSpec

# Two long bags cross into millions of ids, so one row could take all the memory there is.
MAX_CROSSED_IDS = 10_000


@dataclass(frozen=True)
class DerivedSpec(IdSpec):
    """Each name in `inputs` is an earlier id feature or, failing that, a column of single ids."""

    @property
    @abstractmethod
    def inputs(self) -> tuple[str, ...]: ...

    def _read_inputs(self, columns: RawColumns) -> list[Ragged]:
        return [columns.ids.get(name) or read_ids(columns, name) for name in self.inputs]


@dataclass(frozen=True)
class Cross(DerivedSpec):
    """One id for each combination of the ids `of` two or more features; none where one is missing."""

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
        from monolith_torch.kernels.hashing.crosses import cross

        left, *others = self._read_inputs(columns)
        for right in others:
            lengths = left.lengths * right.lengths
            too_many = lengths > MAX_CROSSED_IDS
            reason = f"the cross has {{}} ids, and the limit is {MAX_CROSSED_IDS}: shorten its bags"
            columns.reject(self.name, too_many, reason, pa.array(lengths))
            offsets = offsets_of(np.where(too_many, 0, lengths))
            ids = np.empty(offsets[-1], np.int64)
            # Copies, because Numba would compile once more for each mix of read-only arrays.
            cross(left.ids.copy(), left.offsets, right.ids.copy(), right.offsets, ids, offsets)
            left = Ragged(ids, offsets)
        return left


@dataclass(frozen=True, eq=False)
class SideTable:
    """The ids of each key. `keys` are sorted."""

    keys: np.ndarray = field(repr=False)
    values: Ragged = field(repr=False)

    def arrays(self) -> dict[str, np.ndarray]:
        return {"keys": self.keys, "ids": self.values.ids, "offsets": self.values.offsets}

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(b"/".join(array.tobytes() for array in self.arrays().values())).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SideTable) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def find(self, keys: np.ndarray) -> Ragged:
        rows = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        starts, ends = self.values.offsets[rows], self.values.offsets[rows + 1]
        return self.values.spans(starts, np.where(self.keys[rows] == keys, ends - starts, 0))


@dataclass(frozen=True)
class Lookup(DerivedSpec):
    """What a side table says of the feature `key`, such as the genres of a movie. An unknown key has no ids.

    `value` is the column of the table to read, or a feature of it such as `Bag("genres")`; `table_key` is
    the table's column of keys. They default to `name` and `key`. A data set reads the table from `path`;
    `filled` takes one from memory. Its contents are saved with the model, so serving needs no file.
    """

    _: KW_ONLY
    key: str
    path: str | None = field(default=None, compare=False)
    table_key: str = ""
    value: Any = None
    table: SideTable | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("path", self.path and os.fspath(self.path))
        self._set("table_key", self.table_key or self.key)
        self._require(isinstance(self.key, str) and isinstance(self.table_key, str), "keys are named by text")
        if isinstance(self.value, str | None):
            self._set("value", Id(self.value or self.name))
        reads_ids = isinstance(self.value, IdSpec) and isinstance(self.value, ColumnSpec)
        self._require(reads_ids, "`value` must be a column's name, or an id, bag, sequence or buckets")

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.key,)

    def filled(self, table: Any) -> "Lookup":
        """The same feature with the contents of a DataFrame, an Arrow table or a mapping of columns."""
        column = self.value.column
        bags = {column: self.value.delimiter} if isinstance(self.value, Bag) else {}
        columns = RawColumns(tabulate(table, [self.table_key, column], {self.table_key, column}, bags))
        keys, values = read_ids(columns, self.table_key), self.value.encode(columns)
        order = np.argsort(keys.ids, kind="stable")
        sorted_keys, rows = keys.ids[order], np.flatnonzero(keys.lengths)[order]
        repeated = np.zeros(len(columns.raw), bool)
        repeated[rows[1:][sorted_keys[1:] == sorted_keys[:-1]]] = True
        columns.reject(
            self.table_key, repeated, "the key {} has an earlier row", columns.column(self.table_key)
        )
        columns.raise_first()
        self._require(len(rows) > 0, "its side table has no keys")
        values = values.spans(values.offsets[rows], values.lengths[rows])
        return dataclasses.replace(self, table=SideTable(sorted_keys, values))

    def encode(self, columns: RawColumns) -> Ragged:
        self._require(self.table is not None, "its side table is not read yet: give it to a data set")
        assert self.table is not None
        (keys,) = self._read_inputs(columns)
        return self.table.find(keys.ids).merged(keys.offsets)
