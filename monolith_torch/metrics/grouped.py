"""AUC within groups, such as users, whose examples may come in any order and to any worker."""

from typing import Self

import numpy as np

from monolith_torch.data.sampling import draws
from monolith_torch.metrics.histogram import Histogram, HistogramMetric
from monolith_torch.metrics.metric import Scored

_BINS_A_GROUP = 512
_SMALL_GROUP = 64  # among as many examples as there may be bins
_SEED = 0x6A0C  # not that of a split or of negative sampling


class GroupedAuc(HistogramMetric):
    """The mean of each group's AUC, weighted by the group's size, named "gauc".

    It needs a `group` in the features, such as the user. Groups with only one class are left out.

    It is exact up to about two million examples. Beyond that, each large group is pooled into a few hundred
    bins. If that is not enough, whole groups are sampled by a hash, so that every worker and every model
    keeps the same ones. A group's probability of being kept grows with its weight, so one that could sway the
    mean is always kept.
    """

    name, higher_is_better, kinds, needs_groups = "gauc", True, ("binary",), True
    most_bins = 1 << 21
    _rate, _weight = 1.0, 0.0

    def binned(self, scored: Scored) -> Histogram:
        return Histogram.of(scored.outputs, scored, scored.groups)

    def update(self, scored: Scored) -> None:
        self._weight += scored.weights.sum()
        super().update(scored)

    def merge(self, other: Self) -> None:
        self._rate, self._weight = min(self._rate, other._rate), self._weight + other._weight
        super().merge(other)

    def compute(self) -> float | None:
        aucs, weights = self.histogram.aucs()
        if not weights.any():
            return None
        return np.average(aucs, weights=weights / np.minimum(1, self._rate * self._boosts(weights)))

    def _add(self, more: Histogram) -> None:
        whole = Histogram.joined([self.histogram, more])
        if len(whole) > self.limit or self._rate < 1:
            whole = self._sample(whole.within(_BINS_A_GROUP))
        self.histogram = whole

    def _sample(self, whole: Histogram) -> Histogram:
        numbers = whole.group_numbers()
        sizes = np.bincount(numbers)
        drawn = draws(whole.groups[sizes.cumsum() - 1], _SEED) / 2**53
        drawn /= self._boosts(np.bincount(numbers, whole.weights))
        if sizes[drawn < self._rate].sum() > self.limit:
            order = drawn.argsort()
            self._rate = drawn[order[sizes[order].cumsum().searchsorted(self.limit, side="right")]]
        return whole[(drawn < self._rate)[numbers]]

    def _boosts(self, weights: np.ndarray) -> np.ndarray:
        """How many times likelier than a small one each group is to be kept."""
        return np.maximum(1, weights / self._weight * self.limit / _SMALL_GROUP)
