"""What a feature is, and those that read one column as it stands: ids, bags, sequences, numbers, vectors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from monolith_torch.errors import InputError
from monolith_torch.features.columns.ids import read_bags, read_ids, read_sequences, spellings
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.values import read_numbers
from monolith_torch.features.columns.vectors import ANY_DELIMITER, read_vectors
from monolith_torch.features.ragged import Ragged

MAX_VECTOR_SIZE = 2**16
KINDS: dict[str, type["Spec"]] = {}


@dataclass(frozen=True)
class Spec:
    """What every feature has: a name, and settings that are checked when it is made.

    A class that sets `kind = "text"` goes by that in dicts and configs.
    """

    name: str

    def __init_subclass__(cls) -> None:
        if isinstance(kind := vars(cls).get("kind"), str):
            # The same name is the same class, from a notebook's cell or a script that is loaded again.
            if (taken := KINDS.get(kind)) and (is_built_in(taken) or taken.__qualname__ != cls.__qualname__):
                raise InputError(f"the kind {kind!r} is taken by {taken.__module__}.{taken.__qualname__}")
            KINDS[kind] = cls

    def __post_init__(self) -> None:
        self._require(isinstance(self.name, str) and self.name != "", "its name must be text")

    def _set(self, setting: str, value: Any) -> None:
        object.__setattr__(self, setting, value)

    def _require(self, holds: bool, rule: str) -> None:
        if not holds:
            raise InputError(f"feature {self.name!r}: {rule}")

    def _rising(self, boundaries: Iterable[float]) -> tuple[float, ...]:
        listed = list(boundaries) if isinstance(boundaries, Iterable) else [math.nan]
        holds = all(map(is_finite, listed)) and all(low < high for low, high in pairwise(listed))
        self._require(holds, "boundaries must be a list of rising numbers")
        return tuple(map(float, listed))


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith(f"{__package__}.")


def is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


@dataclass(frozen=True)
class IdSpec(Spec, ABC):
    """A feature that comes out as ids. Their rows are in `table`, which by default has the feature's name."""

    _: KW_ONLY
    table: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(isinstance(self.table, str | None) and self.table != "", "its table is named by text")

    @abstractmethod
    def encode(self, columns: RawColumns) -> Ragged: ...

    def reads(self) -> tuple["ColumnSpec", ...]:
        """The raw columns that `encode` reads, each as the plain feature that would read it alike."""
        return (Id(self.name, decimals=True),)

    def sequence_length(self, earlier: Mapping[str, int]) -> int | None:
        """Its number of positions, if it is a sequence. `earlier` has those of the sequences before it."""
        return None


@dataclass(frozen=True)
class NumberSpec(Spec, ABC):
    """A feature that comes out as `size` floats."""

    size = 1

    @abstractmethod
    def encode(self, columns: RawColumns) -> np.ndarray:
        """[rows] or [rows, size]. NaN is a missing value, and becomes 0."""

    def reads(self) -> tuple["ColumnSpec", ...]:
        """See `IdSpec.reads`."""
        return (Number(self.name),)


@dataclass(frozen=True)
class ColumnSpec(Spec):
    """A feature that reads `column`, which by default has the feature's name."""

    column: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("column", self.column or self.name)
        self._require(isinstance(self.column, str), "its column must be named by text")

    def reads(self) -> tuple["ColumnSpec", ...]:
        return (self,)


@dataclass(frozen=True)
class Id(ColumnSpec, IdSpec):
    """One id a row, such as a user or a country.

    A text file whose column holds only numbers, some with fractions, is refused as a column of floats.
    `decimals=True` says that these are names, such as the versions "1.1" and "1.10".
    """

    kind = "id"

    _: KW_ONLY
    decimals: bool = False

    def encode(self, columns: RawColumns) -> Ragged:
        return read_ids(columns, self.column)


@dataclass(frozen=True)
class Bag(ColumnSpec, IdSpec):
    """Any number of ids a row: a list, or text such as "Comedy|Drama"."""

    kind = "bag"

    _: KW_ONLY
    delimiter: str = "|"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(isinstance(self.delimiter, str) and self.delimiter != "", "delimiter must be text")

    def encode(self, columns: RawColumns) -> Ragged:
        return read_bags(columns, self.column, self.delimiter)


@dataclass(frozen=True)
class Sequence(Bag):
    """The last `length` ids of a bag that is written oldest first, in their order.

    An empty item has no id, but keeps its position, so that parallel sequences stay aligned. The id
    `padding` is dropped before the cut. A trainer sets it to the `padding_idx` of a table that names it.
    """

    kind = "sequence"

    _: KW_ONLY
    length: int = 50
    padding: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(isinstance(self.length, int) and self.length > 0, "length must be at least 1")
        fits = self.padding is None or (isinstance(self.padding, int) and -(2**63) <= self.padding < 2**63)
        self._require(fits, "padding is an integer id")

    def encode(self, columns: RawColumns) -> Ragged:
        whole = read_sequences(columns, self.column, self.delimiter)
        whole = whole if self.padding is None else whole.without(self.padding)
        lengths = np.minimum(whole.lengths, self.length)
        return whole.spans(whole.offsets[1:] - lengths, lengths)

    def sequence_length(self, earlier: Mapping[str, int]) -> int:
        return self.length


def _keeping_sign(function: np.ufunc) -> Callable[[np.ndarray], np.ndarray]:
    return lambda values: np.copysign(function(np.abs(values)), values)


_TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "none": np.asarray,
    "log1p": _keeping_sign(np.log1p),
    "sqrt": _keeping_sign(np.sqrt),
}


@dataclass(frozen=True)
class Number(ColumnSpec, NumberSpec):
    """A float: `(transform(value) - center) / scale`, or 0 where the value is missing.

    "log1p" and "sqrt" act on the magnitude and keep the sign.
    """

    kind = "number"

    _: KW_ONLY
    transform: str = "none"
    center: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.transform in list(_TRANSFORMS), f"transform is one of {', '.join(_TRANSFORMS)}")
        self._require(is_finite(self.center), "center must be a number")
        self._require(is_finite(self.scale) and self.scale > 0, "scale must be above 0")

    def encode(self, columns: RawColumns) -> np.ndarray:
        # Single precision is faster, but would round away what lies near a large center.
        precision: type = np.float64 if self.center else np.float32
        values: np.ndarray = read_numbers(columns, self.column).astype(precision)
        missing = np.isnan(values)
        # Zeroed first because NaN takes the slow path of vectorised logarithms.
        values[missing] = 0
        values = _TRANSFORMS[self.transform](values)
        if (self.center, self.scale) != (0, 1):
            with np.errstate(over="ignore"):
                values = np.where(missing, 0, (values - self.center) / self.scale).astype(np.float32)
            columns.reject(
                self.column, np.isinf(values), "{} is too large to scale", columns.column(self.column)
            )
        return values


@dataclass(frozen=True)
class Vector(ColumnSpec, NumberSpec):
    """`size` floats, such as a pretrained embedding: a list, an array, or text. A missing one is zeros."""

    kind = "vector"

    _: KW_ONLY
    size: int = field()

    def __post_init__(self) -> None:
        super().__post_init__()
        fits = isinstance(self.size, int) and 1 <= self.size <= MAX_VECTOR_SIZE
        self._require(fits, f"size is from 1 to {MAX_VECTOR_SIZE:,}")

    def encode(self, columns: RawColumns) -> np.ndarray:
        return read_vectors(columns, self.column, self.size)


def spelled_ids(spec: Spec, columns: RawColumns) -> pa.Array | None:
    """The text of a feature's ids, if they stand in a column."""
    if not isinstance(spec, Id | Bag) or spec.column not in columns:
        return None
    return spellings(columns, spec.column, getattr(spec, "delimiter", None))


def id_columns(specs: Iterable[ColumnSpec]) -> frozenset[str]:
    return frozenset(spec.column for spec in specs if isinstance(spec, Id | Bag))


def delimiters(specs: Iterable[ColumnSpec]) -> dict[str, str]:
    """What splits the text of each column of lists."""
    return {
        spec.column: spec.delimiter if isinstance(spec, Bag) else ANY_DELIMITER
        for spec in specs
        if isinstance(spec, Bag | Vector)
    }
