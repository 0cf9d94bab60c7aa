"""The base classes of features, and the features that read one column: ids, bags, sequences and numbers."""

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
    """The base class of all features: a name, and settings that are validated on construction.

    A subclass that sets `kind = "text"` can be selected by that kind in dicts and configs.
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
        self._require(holds, "boundaries must be a list of increasing numbers")
        return tuple(map(float, listed))


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith(f"{__package__}.")


def is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


@dataclass(frozen=True)
class IdSpec(Spec, ABC):
    """The base class of categorical features, which turn each row into any number of 64-bit ids.

    To define your own, subclass it as a frozen dataclass and override `encode`. Set the class attribute
    `kind` to make it available in dicts and configs.

    Args:
        name: The name of the feature.
        table: The embedding table for its ids, by default `name`. Features that name the same table share
            their embeddings.

    Raises:
        InputError: If an argument is invalid.
    """

    _: KW_ONLY
    table: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(isinstance(self.table, str | None) and self.table != "", "its table is named by text")

    @abstractmethod
    def encode(self, columns: RawColumns) -> Ragged:
        """Compute the ids of each row.

        Several threads may call it at once with different rows, so it should keep no state.

        Args:
            columns: The raw columns of the rows to encode.

        Returns:
            A list of int64 ids for each row of `columns`. The list is empty for a missing value.
        """

    def reads(self) -> tuple["ColumnSpec", ...]:
        """Declare the raw columns that `encode` reads. Only declared columns are loaded.

        Returns:
            For each column, a built-in spec that reads it in the same way, such as `Id("user")` or
                `Number("price")`. The default is the feature's own column.
        """
        return (Id(self.name, decimals=True),)

    def sequence_length(self, earlier: Mapping[str, int]) -> int | None:
        """Return its length if it is a sequence, or None. `earlier` has the lengths of earlier sequences."""
        return None


@dataclass(frozen=True)
class NumberSpec(Spec, ABC):
    """The base class of numeric features, which turn each row into `size` floats.

    To define your own, subclass it as a frozen dataclass and override `encode`. Set the class attribute
    `kind` to make it available in dicts and configs.

    Args:
        name: The name of the feature.

    Raises:
        InputError: If an argument is invalid.
    """

    size = 1
    """The number of floats for each row."""

    @abstractmethod
    def encode(self, columns: RawColumns) -> np.ndarray:
        """Compute the values of each row.

        Several threads may call it at once with different rows, so it should keep no state.

        Args:
            columns: The raw columns of the rows to encode.

        Returns:
            A float array of shape `[rows]` or `[rows, size]`, which is then cast to float32. NaN marks a
                missing value and becomes 0. A row with an infinite value is rejected.
        """

    def reads(self) -> tuple["ColumnSpec", ...]:
        """Declare the raw columns that `encode` reads. Only declared columns are loaded.

        Returns:
            For each column, a built-in spec that reads it in the same way, such as `Number("price")`. The
                default is the feature's own column.
        """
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
    """A categorical feature with one id in each row, such as a user or a country.

    An integer that fits 64 bits is its own id, and any other text is hashed. A missing value has no id.

    Args:
        name: The name of the feature.
        column: The column to read, by default `name`.
        table: The embedding table for its ids, by default `name`. Features that name the same table share
            their embeddings.
        decimals: Whether values with a fraction are real ids, such as the versions `1.1` and `1.10`. By
            default, a text file's column of numbers with fractions is rejected as ids saved as floats.

    Raises:
        InputError: If an argument is invalid.
    """

    kind = "id"

    _: KW_ONLY
    decimals: bool = False

    def encode(self, columns: RawColumns) -> Ragged:
        return read_ids(columns, self.column)


@dataclass(frozen=True)
class Bag(ColumnSpec, IdSpec):
    """A categorical feature with any number of ids in each row, such as a movie's genres.

    A value is a list, or delimited text such as `Comedy|Drama`.

    Args:
        name: The name of the feature.
        column: The column to read, by default `name`.
        table: The embedding table for its ids, by default `name`. Features that name the same table share
            their embeddings.
        delimiter: The separator between ids in text.

    Raises:
        InputError: If an argument is invalid.
    """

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
    """An ordered list of ids, written oldest first, of which the last `length` are kept.

    An empty item has no id but keeps its position, so parallel sequences stay aligned.

    Args:
        name: The name of the feature.
        column: The column to read, by default `name`.
        table: The embedding table for its ids, by default `name`. Features that name the same table share
            their embeddings.
        delimiter: The separator between ids in text.
        length: The maximum number of ids to keep.
        padding: An id to drop before the sequence is truncated. A trainer sets it to the `padding_idx` of
            the table that names this feature.

    Raises:
        InputError: If an argument is invalid.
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
    """A numeric feature, computed as `(transform(value) - center) / scale`. A missing value gives 0.

    Args:
        name: The name of the feature.
        column: The column to read, by default `name`.
        transform: `none`, `log1p` or `sqrt`. The last two act on the magnitude and keep the sign.
        center: The number to subtract after the transform.
        scale: The positive number to divide by.

    Raises:
        InputError: If an argument is invalid.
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
    """A fixed number of floats in each row, such as a pretrained embedding. The floats are not trained.

    A value is a list, an array or text. A missing value or an empty list gives zeros.

    Args:
        name: The name of the feature.
        column: The column to read, by default `name`.
        size: The number of floats, from 1 to 65,536. A value of another length is rejected.

    Raises:
        InputError: If an argument is invalid.
    """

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
    """Return a feature's ids as text for messages, or None if it does not read them from a column."""
    if not isinstance(spec, Id | Bag) or spec.column not in columns:
        return None
    return spellings(columns, spec.column, getattr(spec, "delimiter", None))


def id_columns(specs: Iterable[ColumnSpec]) -> frozenset[str]:
    return frozenset(spec.column for spec in specs if isinstance(spec, Id | Bag))


def delimiters(specs: Iterable[ColumnSpec]) -> dict[str, str]:
    """Map each column of bags or vectors to the delimiter that splits its text."""
    return {
        spec.column: spec.delimiter if isinstance(spec, Bag) else ANY_DELIMITER
        for spec in specs
        if isinstance(spec, Bag | Vector)
    }
