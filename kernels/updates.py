"""The optimizers' arithmetic, fused into one pass over each row.

A row's state starts as zeros under every rule, so that a new row needs no rule to be made. Narrow weights are
rounded stochastically, by a `seed` that follows from the table, the step, the id and the segment.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from monolith_torch.kernels.compiler import inlined
from monolith_torch.kernels.cuckoo import ABSENT, ID_BYTES, id_at, rows_of
from monolith_torch.kernels.hashing.mixing import combine, mix
from monolith_torch.kernels.intrinsics.memory import AHEAD, field, part, prefetch_row
from monolith_torch.kernels.intrinsics.openmp import parallel_kernel, tables_within
from monolith_torch.kernels.intrinsics.simd import (
    SIMD_WIDTH,
    load,
    maximum,
    minimum,
    splat,
    sqrt,
    store,
    store_stochastically,
    total,
)
from monolith_torch.kernels.layout import index_of, marks_of, table_in_turn
from monolith_torch.kernels.rows.history import note_use, place_of
from monolith_torch.kernels.rows.marks import CHANGED

# Stored with every table, so the numbers never change.
SGD, MOMENTUM, ADAGRAD, ROW_WISE_ADAGRAD, ADAM, AMSGRAD, FTRL = RULES = range(7)
_STORED_SUM = 7  # nothing applies this rule, but stored statistics may have its state
# The state of a segment under each rule: (floats for each weight, floats for the whole segment).
STATE_SIZES = {
    SGD: (0, 0),
    MOMENTUM: (1, 1),
    ADAGRAD: (1, 0),
    ROW_WISE_ADAGRAD: (0, 1),
    ADAM: (2, 1),
    AMSGRAD: (3, 1),
    FTRL: (2, 0),
    _STORED_SUM: (1, 0),
}


class Settings(NamedTuple):
    """Those of all rules. As a tuple they stay in registers, where an array is read again after a store."""

    lr: float
    maximize: float
    weight_decay: float
    decoupled_weight_decay: float
    eps: float
    initial_accumulator_value: float
    momentum: float
    dampening: float
    nesterov: float
    beta1: float
    beta2: float
    beta: float
    l1: float
    l2: float


NAMES = Settings._fields
_SETTINGS = len(NAMES)


@inlined
def _gradient(settings: Any, weights: np.ndarray, gradient: np.ndarray, start: int) -> Any:
    return (
        load(gradient, start) * (1.0 - 2.0 * settings.maximize) + load(weights, start) * settings.weight_decay
    )


@inlined
def _sgd(settings: Any, weights: np.ndarray, gradient: np.ndarray, seed: int) -> None:
    for start in range(0, len(weights), SIMD_WIDTH):
        store_stochastically(
            weights,
            start,
            load(weights, start) - _gradient(settings, weights, gradient, start) * settings.lr,
            seed,
        )


@inlined
def _momentum(settings: Any, weights: np.ndarray, state: np.ndarray, gradient: np.ndarray, seed: int) -> None:
    dim = len(weights)
    velocities = part(state, 0, dim)
    undamped = 1.0 - settings.dampening * state[dim]  # as in torch, a first gradient is not damped
    state[dim] = 1.0
    for start in range(0, dim, SIMD_WIDTH):
        slope = _gradient(settings, weights, gradient, start)
        velocity = load(velocities, start) * settings.momentum + slope * undamped
        store(velocities, start, velocity)
        direction = slope + velocity * settings.momentum if settings.nesterov else velocity
        store_stochastically(weights, start, load(weights, start) - direction * settings.lr, seed)


@inlined
def _adagrad(settings: Any, weights: np.ndarray, state: np.ndarray, gradient: np.ndarray, seed: int) -> None:
    sums = part(state, 0, len(weights))
    for start in range(0, len(weights), SIMD_WIDTH):
        slope = _gradient(settings, weights, gradient, start)
        squares = load(sums, start) + slope * slope
        store(sums, start, squares)
        scale = sqrt(squares + settings.initial_accumulator_value) + settings.eps
        store_stochastically(weights, start, load(weights, start) - slope / scale * settings.lr, seed)


@inlined
def _row_wise_adagrad(
    settings: Any, weights: np.ndarray, state: np.ndarray, gradient: np.ndarray, seed: int
) -> None:
    squares = splat(0.0)
    for start in range(0, len(weights), SIMD_WIDTH):
        slope = _gradient(settings, weights, gradient, start)
        squares = squares + slope * slope
    state[0] += total(squares) / len(weights)
    rate = settings.lr / (math.sqrt(state[0] + settings.initial_accumulator_value) + settings.eps)
    for start in range(0, len(weights), SIMD_WIDTH):
        store_stochastically(
            weights, start, load(weights, start) - _gradient(settings, weights, gradient, start) * rate, seed
        )


@inlined
def _adam(
    settings: Any, weights: np.ndarray, state: np.ndarray, gradient: np.ndarray, seed: int, amsgrad: bool
) -> None:
    # Each row counts its own steps: a row made late needs the same bias correction as one made early.
    dim = len(weights)
    means, squares, peaks = part(state, 1, dim), part(state, 1 + dim, dim), part(state, 1 + 2 * dim, dim)
    state[0] += 1.0
    rate = settings.lr / (1.0 - settings.beta1 ** np.int64(state[0]))
    correction = 1.0 / math.sqrt(1.0 - settings.beta2 ** np.int64(state[0]))
    kept = 1.0 - settings.lr * settings.decoupled_weight_decay
    for start in range(0, dim, SIMD_WIDTH):
        slope = _gradient(settings, weights, gradient, start)
        mean = load(means, start) * settings.beta1 + slope * (1.0 - settings.beta1)
        square = load(squares, start) * settings.beta2 + slope * slope * (1.0 - settings.beta2)
        store(means, start, mean)
        store(squares, start, square)
        if amsgrad:
            square = maximum(square, load(peaks, start))
            store(peaks, start, square)
        store_stochastically(
            weights,
            start,
            load(weights, start) * kept - mean / (sqrt(square) * correction + settings.eps) * rate,
            seed,
        )


@inlined
def _ftrl(
    settings: Any, weights: np.ndarray, state: np.ndarray, gradient: np.ndarray, seed: int, is_new: bool
) -> None:
    """FTRL-Proximal, as in McMahan et al., "Ad Click Prediction: a View from the Trenches" (2013).

    The paper derives a weight from its pull, z. Here the pull is first derived from the weight, which is the
    same unless the weight or the settings came from elsewhere. The stored pull counts only at zero.
    """
    dim = len(weights)
    pulls, sums = part(state, 0, dim), part(state, dim, dim)
    # A weight that is not zero has overcome `l1` already, unless it is only a new row's first value.
    past_l1 = 0.0 if is_new else 1e30
    for start in range(0, dim, SIMD_WIDTH):
        slope, weight = _gradient(settings, weights, gradient, start), load(weights, start)
        squares = load(sums, start) + slope * slope
        curvature = (sqrt(squares) + settings.beta) / settings.lr + settings.l2
        curvature = maximum(curvature, 1e-30)
        held = minimum(maximum(load(pulls, start) - weight * past_l1, -settings.l1), settings.l1)
        pull = held + slope - weight * curvature
        store(pulls, start, pull)
        store(sums, start, squares)
        shrunk = maximum(0.0 - pull - settings.l1, 0.0) - maximum(pull - settings.l1, 0.0)
        store_stochastically(weights, start, shrunk / curvature, seed)


@functools.cache
def kernel_for(rule: int) -> Callable[..., None]:
    """Each rule has a kernel of its own: its loop is tighter, and unused rules are never compiled."""

    def apply(
        start: int,
        stop: int,
        tables: np.ndarray,
        offsets: np.ndarray,
        precision: int,
        kind: np.ndarray,
        numbers: np.ndarray,
        counts: np.ndarray,
        clock: int,
        missed: np.ndarray,
        gradients: np.ndarray,
        segment: int,
        column: int,
        all_settings: np.ndarray,
    ) -> None:
        """Update one segment, which begins at `column`, of these rows. Unless empty, `counts` is their use.

        The arguments before `numbers` are as in `rows/lookup.py`.
        """
        settings = Settings(*to_fixed_tuple(all_settings, _SETTINGS))  # type: ignore[call-arg]
        dim = gradients.shape[1]
        for number in range(*tables_within(offsets, start, stop)):
            table = table_in_turn(tables, number)
            if table.precision != precision:
                continue
            begin, end = max(offsets[number], start), min(offsets[number + 1], stop)
            rows, marks, history, step = (
                rows_of(index_of(table)),
                marks_of(table),
                place_of(table),
                table.step,
            )
            state_start = table.state_start + 4 * table.state_starts[segment]
            stream = combine(combine(table.seed, step), column)
            for position in range(begin - AHEAD, end):
                if position + AHEAD < end:
                    prefetch_row(rows, max(numbers[np.uint64(position + AHEAD)], 0))
                at = np.uint64(position)
                if position < begin or numbers[at] == ABSENT:
                    continue
                own = np.uint64(numbers[at])
                row, gradient, seed = rows[own], gradients[at], mix(stream ^ np.uint64(id_at(rows, own)))
                weights = field(row, ID_BYTES + column * kind.itemsize, dim, kind.dtype)
                state = field(row, state_start, (history.start - state_start) >> 2, np.float32)
                if len(marks):
                    marks[own] = CHANGED
                # With a count of zero it learns, as a sampled negative does, but has not been seen.
                if len(counts) and counts[at]:
                    note_use(row, history, step, counts[at], clock)
                if rule == SGD:
                    _sgd(settings, weights, gradient, seed)
                elif rule == MOMENTUM:
                    _momentum(settings, weights, state, gradient, seed)
                elif rule == ADAGRAD:
                    _adagrad(settings, weights, state, gradient, seed)
                elif rule == ROW_WISE_ADAGRAD:
                    _row_wise_adagrad(settings, weights, state, gradient, seed)
                elif rule != FTRL:
                    _adam(settings, weights, state, gradient, seed, rule == AMSGRAD)
                elif settings.lr > 0:
                    _ftrl(settings, weights, state, gradient, seed, missed[at])

    apply.__qualname__ = f"apply_rule_{rule}"
    return parallel_kernel(apply)


@parallel_kernel
def flag_non_finite(start: int, stop: int, gradients: np.ndarray, is_bad: np.ndarray) -> None:
    """Set `is_bad[0]` if there is a NaN or an infinity among the gradients."""
    values, poison = gradients.reshape(-1)[start * gradients.shape[1] : stop * gradients.shape[1]], splat(0.0)
    for place in range(0, len(values), SIMD_WIDTH):
        poison = poison + load(values, place) * 0.0
    if math.isnan(total(poison)):
        is_bad[0] = True
