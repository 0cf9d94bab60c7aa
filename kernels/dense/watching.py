"""The guard's sums over each step, and its test of them. `training/guard/` says what they mean."""

import math

import numpy as np

from monolith_torch.kernels.compiler import kernel

RECORDS, POSITIVE_RECORDS, WEIGHT, POSITIVES, PREDICTED, LOSS, BINNED = range(7)
BINS = 192  # of logits, for the negatives and then for the positives
_BINS_A_UNIT = 8
_ROWS_LOOKED_AT = 64  # of a step, for missing features

COUNT, USUAL, EXCESS, EVIDENCE = range(4)
ALARM = 8.0  # deviations beyond the allowance, added up
_MOST_AT_ONCE = 0.5 * ALARM  # so that no one reading sets it off
LEAST_READINGS, _MEMORY = 8, 256
_SWINGS = 3.0


@kernel
def add_scores(
    steps: np.ndarray,
    weights: np.ndarray,
    targets: np.ndarray,
    logits: np.ndarray,
    predictions: np.ndarray,
    losses: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Each row goes to the sums of its step. A weight below 0 takes off what a revision replaces."""
    for row in range(len(steps)):
        step, weight = steps[row], np.float64(weights[row])
        if weight == 0:
            continue
        is_positive = targets[row] != 0
        sums[step, RECORDS] += weight > 0
        sums[step, POSITIVE_RECORDS] += weight > 0 and is_positive
        sums[step, WEIGHT] += weight
        sums[step, POSITIVES] += weight * is_positive
        sums[step, PREDICTED] += weight * predictions[row]
        sums[step, LOSS] += weight * losses[row]
        if sums.shape[1] > BINNED and math.isfinite(logits[row]):
            place = int(min(max(logits[row] * _BINS_A_UNIT + BINS // 2, 0.0), BINS - 1.0))
            sums[step, BINNED + BINS * is_positive + place] += weight


@kernel
def count_present(
    offsets: np.ndarray, numbers: np.ndarray, columns: np.ndarray, labels: np.ndarray, sums: np.ndarray
) -> None:
    """The rows, how many have each id feature, number and label, and how many vary in each number."""
    size, ids = len(numbers), (len(offsets) - 1) // len(numbers)
    stride = max(size // _ROWS_LOOKED_AT, 1)
    share = size / ((size + stride - 1) // stride)
    sums[0] = size
    for row in range(0, size, stride):
        for feature in range(ids):
            sums[1 + feature] += share * (offsets[feature * size + row + 1] > offsets[feature * size + row])
        for place in range(len(columns)):
            value = numbers[row, columns[place]]
            sums[1 + ids + place] += share * (value != 0)
            varies = value != 0 and value != numbers[row - 1, columns[place]]
            sums[len(sums) - len(columns) + place] += share * varies
        for place in range(labels.shape[1]):
            sums[1 + ids + len(columns) + place] += share * (not math.isnan(labels[row, place]))


@kernel
def judge(
    values: np.ndarray,
    noises: np.ndarray,
    directions: np.ndarray,
    tolerances: np.ndarray,
    state: np.ndarray,
    is_broken: bool,
    beyond: np.ndarray,
    evidence: np.ndarray,
) -> None:
    """A CUSUM of each figure over these readings, against a usual value that follows them until a break.

    A figure is allowed its tolerance, or a few times what it usually swings by more than its noise. `beyond`
    gets each reading's deviations past that, and `evidence` the sums as they then stand.
    """
    for reading in range(len(values)):
        most = 0.0
        for figure in range(values.shape[1]):
            own, value, noise = state[:, figure], values[reading, figure], noises[reading, figure]
            beyond[reading, figure] = 0.0
            if not math.isnan(value):
                gap, excess = value - own[USUAL], max(own[EXCESS], 0.0)
                deviation = math.sqrt(excess + noise**2)
                allowance = max(tolerances[figure], deviation, _SWINGS * math.sqrt(excess))
                if own[COUNT] >= LEAST_READINGS:
                    worse = gap * directions[figure] if directions[figure] else abs(gap)
                    beyond[reading, figure] = (worse - allowance) / deviation
                    own[EVIDENCE] += min(beyond[reading, figure], _MOST_AT_ONCE)
                    own[EVIDENCE] = min(max(own[EVIDENCE], 0.0), ALARM)
                    reach = allowance + deviation
                    gap = min(max(gap, -reach), reach)
                if not is_broken and own[EVIDENCE] < ALARM:
                    own[COUNT] += 1
                    share = 1 / min(own[COUNT], _MEMORY)
                    own[USUAL] += share * gap
                    if own[COUNT] > 1:
                        own[EXCESS] += share * ((1 - share) * gap**2 - noise**2 - own[EXCESS])
            evidence[reading, figure] = own[EVIDENCE]
            most = max(most, own[EVIDENCE])
        is_broken = most >= ALARM or (is_broken and most > 0)
