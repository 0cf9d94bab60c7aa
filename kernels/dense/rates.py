"""The arithmetic of the `Rate` baseline in `tasks/baselines.py`, which every step does on a few numbers."""

import math

import numpy as np

from monolith_torch.kernels.compiler import inlined, kernel

FEW, ENOUGH = 30, 10_000  # examples of the rarer class, which give its rate within about 20% and 1%
MOST_EVIDENCE = 15.0  # in nats
_RECENT = 1024  # examples: more would lag behind the optimizer, and fewer be too small a sample
_MOST_CORRECTION = 0.3  # more than that is no optimizer's noise, but unusual input


@kernel
def add_totals(
    outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, corrections: np.ndarray, totals: np.ndarray
) -> None:
    """Negatives and positives as they were seen, and as they were predicted without the correction."""
    for column in range(outputs.shape[1]):
        whole = seen = expected = 0.0
        for row in range(len(outputs)):
            weight = weights[row, column]
            whole, seen = whole + weight, seen + weight * targets[row, column]
            expected += weight / (1 + math.exp(min(corrections[column] - outputs[row, column], 700.0)))
        totals[0, column], totals[1, column] = max(whole - seen, 0.0), max(seen, 0.0)
        totals[2, column], totals[3, column] = max(whole - expected, 0.0), max(expected, 0.0)


@inlined
def _log_odds(negatives: float, positives: float) -> float:
    return math.log((positives + 1e-30) / (negatives + 1e-30))


@inlined
def _within(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@kernel
def learn(
    state: np.ndarray,
    totals: np.ndarray,
    examples: np.ndarray,
    follows: np.ndarray,
    is_trained: np.ndarray,
    shifts: np.ndarray,
) -> None:
    """Move `state` on, and write to `shifts` what `Baseline.learn` returns."""
    for column in range(len(examples)):
        own, given, heeded = state[:, column], totals[:, column], 1.0 * follows[column]
        # Revisions can take off more than a step adds, and more than a young model has seen.
        fewest = -0.5 * own[0], -0.5 * own[1]
        sums = (
            max(given[0], fewest[0]),
            max(given[1], fewest[1]),
            max(given[2], fewest[0]),
            max(given[3], fewest[1]),
        )
        negatives, positives, evidence, correction = own[0], own[1], own[4], own[5]
        kept, rarer = math.exp(-examples[column] / _RECENT), min(negatives, positives)
        low, high = max(own[2] * kept + sums[2], 1e-300), max(own[3] * kept + sums[3], 1e-300)
        if rarer > FEW:
            gap = _within(_log_odds(negatives, positives) - _log_odds(low, high), _MOST_CORRECTION)
            mean = sums[3] / (sums[2] + sums[3]) if min(sums[2], sums[3]) > 0 else high / (low + high)
            # How much likelier this step's labels are with the correction than without.
            evidence += sums[1] * gap - (sums[0] + sums[1]) * math.log1p(mean * math.expm1(gap))
        start = 0.0
        if rarer < ENOUGH and (follows[column] or not is_trained[column]):
            start = _log_odds(negatives + sums[0], positives + sums[1])
            start -= _log_odds(negatives + sums[2] * heeded, positives + sums[3] * heeded)
        negatives, positives = negatives + sums[0], positives + sums[1]
        shrinkage = min(1.0, 2 * ENOUGH / min(negatives, positives))
        shifted = high * math.exp(start)
        own[0], own[1] = negatives * shrinkage, positives * shrinkage
        own[2], own[3] = low * (low + high) / (low + shifted), shifted * (low + high) / (low + shifted)
        own[4] = _within(evidence, MOST_EVIDENCE)
        gap = _within(_log_odds(own[0], own[1]) - _log_odds(own[2], own[3]), _MOST_CORRECTION)
        own[5] = gap / (1 + math.exp(-own[4])) * heeded
        shifts[0, column], shifts[1, column] = start - correction + own[5], start - correction
