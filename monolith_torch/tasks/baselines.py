"""What a model should predict before it knows anything, for each kind of task. `BaseRate` applies it.

Each keeps six float64 rows for each of its output columns, and learns from sums, which add up over workers.
"""

import numpy as np

from monolith_torch.kernels.dense import rates
from monolith_torch.kernels.dense.rates import ENOUGH

STATE_ROWS = 6

_FIRST_EVIDENCE = 5.0  # in nats
_FENCE = 10.0  # standard deviations
_ABSURD = 1e4


class Baseline:
    """The baseline that leaves the outputs unchanged, and the interface of the others.

    `follows` says for each column whether predicting the mean minimizes the loss. Only then may the model's
    errors move the offset: under any other loss, that would undo what the optimizer has done. `is_trained`
    marks the columns that a model had learned before it got this baseline, which must not be initialized
    again.
    """

    is_columnwise = False  # whether one of these can serve several tasks at once
    is_scaled = False

    def __init__(self, width: int) -> None:
        self.state, self.follows = np.zeros((STATE_ROWS, width)), np.ones(width, bool)
        self.is_trained = np.zeros(width, bool)

    @property
    def center(self) -> np.ndarray:
        return np.zeros(len(self.follows))

    @property
    def scale(self) -> np.ndarray:
        return np.ones(len(self.follows))

    def totals(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Sums `[n, width]` and two of `[n, tasks]` to `[4, width]`. Missing targets are 0, with weight 0."""
        return np.zeros((4, outputs.shape[1]))

    def learn(self, totals: np.ndarray, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns how far the offset moves, and how much of that the loss of this step is to see."""
        return 0 * examples, 0 * examples

    def errors(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Measures how extreme each output is, where 50 suggests divergence. It is positive only if wrong."""
        return np.zeros(targets.shape)


class Rate(Baseline):
    """The offset of a binary label, which has two parts.

    The start makes a new model predict as many positives as it has seen, which would take an optimizer
    thousands of steps. It follows the model's errors, so it also cancels the effect of random initial
    weights.

    The correction moves the recent mean prediction to the long-run rate, since an optimizer overreacts to its
    last few dozen positives. It is weighted by how much better it has been predicting, so it turns itself off
    when the rate really changes. The loss never sees it.
    """

    is_columnwise = True

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.state = _first_state(np.full((2, width), 0.5), _FIRST_EVIDENCE)

    def totals(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        totals = np.empty((4, outputs.shape[1]))
        rates.add_totals(*map(np.ascontiguousarray, (outputs, targets, weights, self.state[-1])), totals)
        return totals

    def learn(self, totals: np.ndarray, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.state, shifts = self.state.copy(), np.empty((2, len(examples)))
        given = map(np.ascontiguousarray, (totals, examples, self.follows, self.is_trained))
        rates.learn(self.state, *given, shifts)
        return shifts[0], shifts[1]

    def errors(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return outputs * (1 - 2 * targets)


def trained_rates(width: int, counts: np.ndarray | None = None) -> np.ndarray:
    """The state of a `Rate` for a model that was trained without one, and is to predict as it did."""
    return _first_state(
        np.full((2, width), float(ENOUGH)) if counts is None else counts, -rates.MOST_EVIDENCE
    )


def _first_state(counts: np.ndarray, evidence: float) -> np.ndarray:
    """Negatives and positives, the same as recently predicted, the evidence, and the correction."""
    return np.vstack([counts, counts / counts.sum(axis=0), np.full_like(counts[0], evidence), 0 * counts[0]])


class ClassRates(Baseline):
    """The start of a `Rate`, for the classes of one label. The first row of the state counts them."""

    def totals(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        totals, odds = np.zeros((4, outputs.shape[1])), np.exp(outputs - outputs.max(axis=1, keepdims=True))
        totals[0] = np.bincount(targets[:, 0].astype(np.int64), weights[:, 0], outputs.shape[1])
        totals[1] = (weights[:, 0] / odds.sum(axis=1)) @ odds
        return totals

    def learn(self, totals: np.ndarray, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        counts, (seen, predicted, *_) = self.state[0] + 0.5, totals
        # Revisions subtract, and must not make a count negative.
        seen, predicted = np.maximum(seen, 0.5 - counts), np.maximum(predicted, 0.25 - counts)
        expected = counts + np.where(self.follows, predicted, seen.sum() * counts / counts.sum())
        start = np.log((counts + seen) / expected) * (counts.min() < ENOUGH)
        start *= self.follows | ~self.is_trained
        self.state = np.vstack([self.state[0] + seen, self.state[1:]])
        return start, start

    def errors(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        right = np.take_along_axis(outputs, np.nan_to_num(targets).astype(np.int64), axis=1)
        behind, ahead = outputs.max(axis=1, keepdims=True) - right, right - outputs.min(axis=1, keepdims=True)
        return np.where(behind > 0, behind, -ahead) + 0 * targets


class Moments(Baseline):
    """The mean and standard deviation of a regression label, so that the model's layers work at unit scale.

    After the first examples the offset is fixed, and the scale can only grow, slowly. So one bad value does
    not change the predictions, and a label that grows permanently is still followed.
    """

    is_columnwise = is_scaled = True

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.state[4] = 1  # weight, examples since the label first varied, mean, variance, scale, offset

    @property
    def center(self) -> np.ndarray:
        return self.state[2]

    @property
    def scale(self) -> np.ndarray:
        return self.state[4]

    def totals(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        deviations, raw = targets - self.center, (outputs - self.state[5]) / self.scale
        for column in np.flatnonzero(~self.follows):
            _trim(deviations[:, column], weights[:, column] > 0)
        return (np.stack([np.ones_like(raw), deviations, deviations**2, raw]) * weights).sum(axis=1)

    def learn(self, totals: np.ndarray, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (added, first, second, raw), (weight, count, mean, variance, scale, offset) = totals, self.state
        is_young, whole = count < ENOUGH, np.where(weight + added > 0, weight + added, np.nan)
        reach, moved = np.where(is_young, np.inf, _FENCE * scale), np.where(added > 0, added, examples)
        # A revision changes the sums, and adds no weight.
        step = first.clip(-moved * reach, moved * reach) / whole
        variance = ((weight * variance + second.clip(max=moved * reach**2)) / whole - step**2).clip(min=0)
        varies = variance > (3e-8 * (mean + step)) ** 2  # by more than rounding
        scale = np.where(varies, np.sqrt(variance), scale).clip(min=np.where(is_young, 0, scale))
        error = first + added * (mean - offset) - np.where(self.is_trained, self.scale, scale) * raw
        start = np.where(self.follows, error / whole, step * ~self.is_trained) * is_young
        self.state = np.vstack(
            [whole, count + examples * varies, mean + step, variance, scale, offset + start]
        )
        return start, start

    def errors(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        size, miss = np.abs(outputs - self.center) / self.scale, np.abs(outputs - targets) / self.scale
        # An outlier among the targets does not mean that the model has diverged.
        return np.where(miss > size / 2, size, -size.clip(max=_ABSURD)) + 0 * targets


def _trim(values: np.ndarray, counted: np.ndarray) -> None:
    """A loss of the user's own may well be meant to ignore outliers, so they must not set the scale."""
    low, high = np.quantile(values[counted], [0.01, 0.99], method="nearest") if counted.any() else (0, 0)
    if low < high:
        values.clip(2 * low - high, 2 * high - low, out=values)
