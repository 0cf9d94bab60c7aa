"""Metrics that follow from sums over the examples. They are exact, and keep a few numbers."""

import math
from typing import Self

import numpy as np

from monolith_torch.metrics.metric import MeanMetric, Metric, Scored

_LEAST_CHANCE = np.finfo(np.float64).eps  # as in scikit-learn


class LogLoss(MeanMetric):
    """The log loss, or cross entropy, named "logloss"."""

    name, higher_is_better, kinds = "logloss", False, ("binary", "multiclass")

    def values(self, scored: Scored) -> np.ndarray:
        return _log_losses(scored)


class NormalizedEntropy(MeanMetric):
    """Normalized entropy, named "ne": the log loss divided by that of always predicting the base rate."""

    name, higher_is_better, kinds = "ne", False, ("binary",)

    def values(self, scored: Scored) -> np.ndarray:
        return np.stack([_log_losses(scored), scored.targets, 1 - scored.targets])

    def finish(self, mean: np.ndarray) -> float | None:
        loss, *rates = mean
        return loss / -sum(rate * math.log(rate) for rate in rates) if all(rates) else None


class CalibrationRatio(MeanMetric):
    """The mean prediction divided by the mean label, named "calibration". It is ideally 1."""

    name, kinds = "calibration", ("binary", "regression")

    def values(self, scored: Scored) -> np.ndarray:
        return np.stack([scored.predictions, scored.targets])

    def finish(self, mean: np.ndarray) -> float | None:
        return mean[0] / mean[1] if mean[1] else None


class Accuracy(MeanMetric):
    """How often the most probable class is the true one, named "accuracy". A tie goes to the first."""

    name, higher_is_better, kinds = "accuracy", True, ("binary", "multiclass")

    def values(self, scored: Scored) -> np.ndarray:
        chances = scored.predictions
        return (chances > 0.5 if chances.ndim == 1 else chances.argmax(axis=1)) == scored.targets


class Rmse(MeanMetric):
    """The root mean squared error, named "rmse"."""

    name, higher_is_better, kinds = "rmse", False, ("binary", "regression")

    def values(self, scored: Scored) -> np.ndarray:
        return (scored.predictions - scored.targets) ** 2

    def finish(self, mean: float) -> float:
        return math.sqrt(mean)


class Mae(MeanMetric):
    """The mean absolute error, named "mae"."""

    name, higher_is_better, kinds = "mae", False, ("binary", "regression")

    def values(self, scored: Scored) -> np.ndarray:
        return np.abs(scored.predictions - scored.targets)


class RSquared(Metric):
    """The coefficient of determination, named "r2"."""

    name, higher_is_better, kinds = "r2", True, ("regression",)

    def __init__(self) -> None:
        self._weight = self._mean = self._spread = self._error = 0.0

    def update(self, scored: Scored) -> None:
        targets, weights = scored.targets, scored.weights
        mean = targets[0] + np.average(targets - targets[0], weights=weights)  # exact if all are equal
        spread, error = (((each - targets) ** 2 * weights).sum() for each in (mean, scored.predictions))
        self._add(weights.sum(), mean, spread, error)

    def merge(self, other: Self) -> None:
        if other._weight:
            self._add(other._weight, other._mean, other._spread, other._error)

    def compute(self) -> float | None:
        return 1 - self._error / self._spread if self._spread else None

    def _add(self, weight: float, mean: float, spread: float, error: float) -> None:
        """Chan's update. A mean of squares would lose the spread of large numbers."""
        share, shift = weight / (self._weight + weight), mean - self._mean
        self._spread += spread + shift**2 * self._weight * share
        self._mean += shift * share
        self._weight += weight
        self._error += error


def _log_losses(scored: Scored) -> np.ndarray:
    chances, targets = scored.predictions, scored.targets
    if chances.ndim == 1:
        right = np.where(targets, chances, 1 - chances)
    else:
        right = chances[np.arange(len(targets)), targets.astype(np.int64)]
    return -np.log(np.maximum(right, _LEAST_CHANCE))
