"""Bucketized numbers, from which a model can learn any shape of response. A missing value has no bucket."""

import dataclasses
from dataclasses import KW_ONLY, dataclass

import numpy as np

from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.values import read_numbers
from monolith_torch.features.ragged import Ragged
from monolith_torch.features.specs import ColumnSpec, IdSpec, is_finite


def _between(boundaries: tuple[float, ...], values: np.ndarray) -> Ragged:
    return Ragged.where(~np.isnan(values), np.searchsorted(boundaries, values, side="right"))


@dataclass(frozen=True)
class Buckets(ColumnSpec, IdSpec):
    """A number bucketized at fixed boundaries. Its id is the count of boundaries that the value has reached.

    With `boundaries=(18, 65)`, 17 has the id 0, 18 has 1 and 70 has 2. A missing value has no id.

    Args:
        name: The name of the feature.
        column: The column to read, by default `name`.
        table: The embedding table for its ids, by default `name`. Features that name the same table share
            their embeddings.
        boundaries: One or more finite numbers in increasing order.

    Raises:
        InputError: If an argument is invalid.
    """

    kind = "buckets"

    _: KW_ONLY
    boundaries: tuple[float, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("boundaries", self._rising(self.boundaries))
        self._require(len(self.boundaries) > 0, "boundaries must not be empty")

    def encode(self, columns: RawColumns) -> Ragged:
        return _between(self.boundaries, read_numbers(columns, self.column))


@dataclass(frozen=True)
class LogBuckets(ColumnSpec, IdSpec):
    """A number bucketized on a log scale. Its id is `floor(log(1 + abs(x), base))`, with the sign of `x`.

    In base 2, 0 has the id 0, 1 and 2 have 1, and 3 to 6 have 2. A missing value has no id.

    Args:
        name: The name of the feature.
        column: The column to read, by default `name`.
        table: The embedding table for its ids, by default `name`. Features that name the same table share
            their embeddings.
        base: The base of the logarithm, above 1.

    Raises:
        InputError: If an argument is invalid.
    """

    kind = "log_buckets"

    _: KW_ONLY
    base: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(is_finite(self.base) and self.base > 1, "base must be above 1")

    def encode(self, columns: RawColumns) -> Ragged:
        values = read_numbers(columns, self.column)
        # The nudge keeps an exact power, such as 1 + 999 in base 10, from rounding into the bucket below.
        powers = np.floor(np.log1p(np.abs(values)) / np.log(self.base) + 1e-12)
        return Ragged.where(~np.isnan(values), np.copysign(powers, values))


@dataclass(frozen=True)
class QuantileBuckets(ColumnSpec, IdSpec):
    """A number bucketized at its quantiles, so that the buckets are about equally full.

    A trainer fits the boundaries on its first training data. In a loop of your own, call `Dataset.fitted`.
    A very common value gets its own bucket, and a missing value has no id.

    Args:
        name: The name of the feature.
        column: The column to read, by default `name`.
        table: The embedding table for its ids, by default `name`. Features that name the same table share
            their embeddings.
        count: The maximum number of buckets, from 2 to 10,000.
        boundaries: The fitted boundaries in increasing order, or None before fitting.

    Raises:
        InputError: If an argument is invalid.
    """

    kind = "quantile_buckets"

    _: KW_ONLY
    count: int = 10
    boundaries: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(isinstance(self.count, int) and 2 <= self.count <= 10_000, "count is from 2 to 10,000")
        if self.boundaries is not None:
            self._set("boundaries", self._rising(self.boundaries))

    def fitted(self, sample: np.ndarray) -> "QuantileBuckets":
        """Return a copy with boundaries fitted on `sample`, in which NaN is a missing value."""
        sample = np.sort(sample[~np.isnan(sample)])
        self._require(len(sample) > 0, f"column {self.column!r} has no values to take quantiles of")
        last_of_each = sample[(np.arange(1, self.count) * len(sample) - 1) // self.count]
        # A bucket starts at the next larger value, so that a very common one, often 0, has its own.
        starts = np.unique(np.searchsorted(sample, last_of_each, side="right"))
        return dataclasses.replace(self, boundaries=tuple(sample[starts[starts < len(sample)]]))

    def encode(self, columns: RawColumns) -> Ragged:
        self._require(self.boundaries is not None, "its quantiles are not fitted: call Dataset.fitted()")
        return _between(self.boundaries or (), read_numbers(columns, self.column))
