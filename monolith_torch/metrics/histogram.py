"""Examples in the order of a value, with neighbours pooled once there are too many to keep."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from monolith_torch.metrics.metric import Metric, Scored

_FEWEST_BINS = 4096


@dataclass(frozen=True)
class Histogram:
    """Bins of 28 bytes, in the order of their group and then of their value. No array is ever changed.

    A bin has the mean value of its examples, their weight, and the weighted total of their targets.
    """

    groups: np.ndarray
    values: np.ndarray
    weights: np.ndarray
    totals: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, scored: Scored, groups: np.ndarray | None = None) -> "Histogram":
        """A bin for each example. They are in no order until they are `joined`."""
        groups = np.zeros(len(values), np.int64) if groups is None else groups
        return cls(groups, values.astype(np.float32), scored.weights, scored.weights * scored.targets)

    @classmethod
    def empty(cls) -> "Histogram":
        return cls(np.empty(0, np.int64), np.empty(0, np.float32), np.empty(0), np.empty(0))

    @classmethod
    def joined(cls, parts: Iterable["Histogram"]) -> "Histogram":
        """With one bin for each distinct value of a group, which loses nothing."""
        whole = cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))
        order = whole.values.argsort()
        whole = whole[order[whole.groups[order].argsort(kind="stable")] if whole.groups.any() else order]
        return whole._pooled(_is_first(whole.groups) | _is_first(whole.values))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, bins: np.ndarray) -> "Histogram":
        return Histogram(*(column[bins] for column in vars(self).values()))

    def group_numbers(self) -> np.ndarray:
        """For each bin, the place of its group among the groups."""
        return _is_first(self.groups).cumsum() - 1

    def within(self, limit: int) -> "Histogram":
        """With at most `limit` bins in each group."""
        numbers = self.group_numbers()
        is_small = np.bincount(numbers)[numbers] <= limit
        if is_small.all():
            return self
        # The positives get as many bins as all the weight does, so that bins are narrow where they are dense.
        shares = (_shares(self.weights, numbers) + _shares(np.abs(self.totals), numbers)) / 2
        steps = limit // 2 - 1
        # A value that many examples share keeps its own bin, so that it still ties with those to come.
        starts = _is_first(((shares.cumsum() - shares) * steps).astype(np.int64)) | (shares * steps >= 1)
        return self._pooled(starts | is_small | _is_first(numbers))

    def quantiles(self, count: int) -> "Histogram":
        """One group in `count` bins of equal weight, or fewer: equal values are never parted."""
        middles = (self.weights.cumsum() - self.weights / 2) / self.weights.sum()
        return self._pooled(_is_first((middles * count).astype(np.int64).clip(max=count - 1)))

    def aucs(self) -> tuple[np.ndarray, np.ndarray]:
        """The AUC of each group, where a tie counts half; and its weight, or 0 if it has one class only."""
        numbers, negatives = self.group_numbers(), self.weights - self.totals
        shares = _shares(negatives, numbers)
        before = shares.cumsum() - shares
        beaten = before - before[_is_first(numbers)][numbers] + shares / 2
        has_both = (np.bincount(numbers, self.totals) > 0) & (np.bincount(numbers, negatives) > 0)
        aucs = np.bincount(numbers, _shares(self.totals, numbers) * beaten)
        aucs = np.where(np.bincount(numbers, np.isnan(self.values)), np.nan, aucs.clip(0, 1))
        return aucs, np.bincount(numbers, self.weights) * has_both

    def _pooled(self, is_start: np.ndarray) -> "Histogram":
        if is_start.all():
            return self
        starts = np.flatnonzero(is_start)
        weights, totals, values = (
            np.add.reduceat(each, starts) for each in (self.weights, self.totals, self.weights * self.values)
        )
        return Histogram(self.groups[starts], (values / weights).astype(np.float32), weights, totals)


class HistogramMetric(Metric):
    """A metric of one histogram, which is exact up to `most_bins` distinct values."""

    most_bins = 1 << 16
    histogram = Histogram.empty()
    _share = 1.0

    @property
    def limit(self) -> int:
        return max(_FEWEST_BINS, round(self.most_bins * self._share))

    def binned(self, scored: Scored) -> Histogram:
        return Histogram.of(scored.outputs, scored)

    def update(self, scored: Scored) -> None:
        self._add(self.binned(scored))

    def merge(self, other: Self) -> None:
        self._add(other.histogram)

    def limit_memory(self, share: float) -> None:
        self._share = share

    def _add(self, more: Histogram) -> None:
        self.histogram = Histogram.joined([self.histogram, more]).within(self.limit)


def _is_first(values: np.ndarray) -> np.ndarray:
    """Which values differ from the one before."""
    differs = np.ones(len(values), bool)
    differs[1:] = values[1:] != values[:-1]
    return differs


def _shares(amounts: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Each amount over the sum of its group's."""
    sums = np.bincount(numbers, amounts)
    return amounts / np.where(sums, sums, 1)[numbers]
