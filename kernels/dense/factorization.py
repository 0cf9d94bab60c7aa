"""A factorization machine straight from a lookup's distinct rows, and its gradient straight back to them.

A row is a vector of `dim`, which may be 0, and then a first-order weight for each output. `route` leads from
bags to rows as in `pooling.py`, and every feature has a bag for each example. `inputs` has each example's
vectors side by side and then its numbers, as float32 or bfloat16. `sums` has the sum of those vectors.

Bags lie feature by feature, and vectors are best added example by example. So `slots`, [examples, features],
has for each bag its one row, or `_EMPTY`, or `_SEVERAL` less its table's number.
"""

from typing import Any

import numpy as np

from monolith_torch.kernels.compiler import inlined, kernel
from monolith_torch.kernels.intrinsics.memory import part, prefetch
from monolith_torch.kernels.intrinsics.openmp import parallel_kernel
from monolith_torch.kernels.intrinsics.simd import SIMD_WIDTH, load, splat, store, total
from monolith_torch.kernels.pooling import members_of

TILE = 128  # examples, whose slots stay in the cache while one feature after another is filled in
_EMPTY, _SEVERAL = -1, -2
_AHEAD = 2  # examples


@inlined
def _bag(route: Any, feature: int, example: np.uint64) -> tuple[np.uint64, np.uint64, float]:
    _, modes, _, feature_bags, bag_offsets, _ = route
    return members_of(bag_offsets, np.uint64(feature_bags[feature]) + example, modes[feature])


@inlined
def _add_weights(route: Any, tile: Any, rows: np.ndarray, slots: np.ndarray, logits: np.ndarray) -> None:
    """Sum each example's first-order weights, and fill in its slots."""
    table_features, _, row_offsets, _, _, inverse = route
    dim = np.uint64(rows.shape[1] - logits.shape[1])
    for output in range(np.uint64(logits.shape[1])):
        for table in range(len(table_features) - 1):
            base = row_offsets[table]
            for feature in range(np.uint64(table_features[table]), np.uint64(table_features[table + 1])):
                for example in range(*tile):
                    begin, end, scale = _bag(route, feature, example)
                    slot, summed = _EMPTY, np.float32(0)
                    if end - begin == 1:
                        slot = base + inverse[begin]
                        summed = rows[np.uint64(slot), dim + output]
                    elif end > begin:
                        slot = _SEVERAL - table
                        for member in range(begin, end):
                            summed += rows[np.uint64(base + inverse[member]), dim + output] * np.float32(
                                scale
                            )
                    slots[example, feature] = slot
                    logits[example, output] += summed


@inlined
def _add_vectors(route: Any, example: np.uint64, start: int, lanes: int, rows: np.ndarray, saved: Any) -> Any:
    """For `lanes` of each vector from `start` on. Returns their part of the products of all pairs."""
    slots, sums, inputs = saved
    own, coming = slots[example], slots[min(example + np.uint64(_AHEAD), np.uint64(len(slots) - 1))]
    flat, dim, earlier, products = inputs[example], sums.shape[1], splat(0.0), splat(0.0)
    for feature in range(len(own)):
        prefetch(rows, coming[feature])
        slot, vector = own[feature], splat(0.0)
        if slot >= 0:
            vector = load(part(rows[np.uint32(slot)], start, lanes), 0)
        elif slot != _EMPTY:
            begin, end, scale = _bag(route, feature, example)
            for member in range(begin, end):
                row = rows[route[2][_SEVERAL - slot] + route[5][member]]
                vector = vector + load(part(row, start, lanes), 0)
            vector = vector * scale
        store(part(flat, feature * dim + start, lanes), 0, vector)
        products, earlier = products + earlier * vector, earlier + vector
    store(part(sums[example], start, lanes), 0, earlier)
    return products


@parallel_kernel
def forward(
    first: int,
    last: int,
    route: Any,
    rows: np.ndarray,
    dense: Any,
    scales: tuple[float, float],
    saved: Any,
    logits: np.ndarray,
) -> None:
    """For the tiles from `first` to `last`. `scales` are those of the first-order and the pairwise sum.

    `dense` is (numbers, weight as [outputs, numbers], bias), and `saved` is (slots, sums, inputs).
    """
    (numbers, weight, bias), (slots, sums, inputs) = dense, saved
    dim, width, tail = sums.shape[1], numbers.shape[1], sums.shape[1] % SIMD_WIDTH
    for number in range(first, last):
        tile = np.uint64(number * TILE), np.uint64(min((number + 1) * TILE, len(logits)))
        logits[tile[0] : tile[1]].reshape(-1)[:] = 0.0
        _add_weights(route, tile, rows, slots, logits)
        for example in range(*tile):
            products = splat(0.0)
            # With the number of lanes a constant, the loop over features has no branch for a row's tail.
            for start in range(0, dim - SIMD_WIDTH + 1, SIMD_WIDTH):
                products = products + _add_vectors(route, example, start, SIMD_WIDTH, rows, saved)
            if tail:
                products = products + _add_vectors(route, example, dim - tail, tail, rows, saved)
            for output in range(len(bias)):
                weighted = products * scales[1]
                for at in range(0, width, SIMD_WIDTH):
                    weighted = weighted + load(numbers[example], at) * load(weight[output], at)
                logits[example, output] = logits[example, output] * scales[0] + total(weighted) + bias[output]
            for at in range(0, width if dim else 0, SIMD_WIDTH):
                store(part(inputs[example], inputs.shape[1] - width, width), at, load(numbers[example], at))


@inlined
def _to_vectors(
    route: Any, example: np.uint64, start: int, lanes: int, features: Any, saved: Any, slopes: Any
) -> None:
    (slots, sums, inputs), (of_pairs, of_inputs, of_vectors) = saved, slopes
    own, coming = slots[example], slots[min(example + np.uint64(_AHEAD), np.uint64(len(slots) - 1))]
    flat, of_flat, dim = inputs[example], of_inputs[example], sums.shape[1]
    summed, of_pair = load(part(sums[example], start, lanes), 0), splat(of_pairs[example])
    for feature in range(*features):
        prefetch(of_vectors, coming[feature])
        slot, at = own[feature], np.int64(feature) * dim + start
        slope = (summed - load(part(flat, at, lanes), 0)) * of_pair + load(part(of_flat, at, lanes), 0)
        if slot >= 0:
            row = part(of_vectors[np.uint32(slot)], start, lanes)
            store(row, 0, load(row, 0) + slope)
        elif slot != _EMPTY:
            begin, end, scale = _bag(route, feature, example)
            for member in range(begin, end):
                row = part(of_vectors[route[2][_SEVERAL - slot] + route[5][member]], start, lanes)
                store(row, 0, load(row, 0) + slope * scale)


@inlined
def _to_weights(
    route: Any,
    example: np.uint64,
    features: Any,
    slots: np.ndarray,
    slope: np.float32,
    of_weights: np.ndarray,
) -> None:
    for feature in range(*features):
        slot = slots[example, feature]
        if slot >= 0:
            of_weights[np.uint32(slot)] += slope
        elif slot != _EMPTY:
            begin, end, scale = _bag(route, feature, example)
            for member in range(begin, end):
                of_weights[route[2][_SEVERAL - slot] + route[5][member]] += slope * np.float32(scale)


@parallel_kernel
def backward(
    first: int,
    last: int,
    route: Any,
    saved: Any,
    slopes: Any,
    of_logits: np.ndarray,
    factor: float,
    of_weights: np.ndarray,
) -> None:
    """For the rows of the tables from `first` to `last`. `slopes` is (of_pairs, of_inputs, of_vectors)."""
    table_features, _, row_offsets = route[:3]
    features, of_vectors = (np.uint64(table_features[first]), np.uint64(table_features[last])), slopes[2]
    dim, tail = of_vectors.shape[1], of_vectors.shape[1] % SIMD_WIDTH
    of_vectors[row_offsets[first] : row_offsets[last]].reshape(-1)[:] = 0.0
    of_weights[row_offsets[first] : row_offsets[last]].reshape(-1)[:] = 0.0
    for example in range(np.uint64(len(of_logits))):
        for start in range(0, dim - SIMD_WIDTH + 1, SIMD_WIDTH):
            _to_vectors(route, example, start, SIMD_WIDTH, features, saved, slopes)
        if tail:
            _to_vectors(route, example, dim - tail, tail, features, saved, slopes)
    for output in range(of_logits.shape[1]):
        for example in range(np.uint64(len(of_logits))):
            slope = np.float32(of_logits[example, output] * factor)
            _to_weights(route, example, features, saved[0], slope, of_weights[:, output])


@kernel
def backward_dense(
    numbers: np.ndarray,
    of_logits: np.ndarray,
    pair_scale: float,
    of_weight: np.ndarray,
    of_bias: np.ndarray,
    of_pairs: np.ndarray,
) -> None:
    """`of_weight` is [outputs, numbers]. `of_pairs` begins as zeros."""
    for output in range(len(of_bias)):
        summed, own = 0.0, of_weight[output]
        for example in range(len(numbers)):
            summed += of_logits[example, output]
            of_pairs[example] += of_logits[example, output] * pair_scale
        of_bias[output] = summed
        for start in range(0, len(own), SIMD_WIDTH):
            slopes = splat(0.0)
            for example in range(len(numbers)):
                slopes = slopes + load(numbers[example], start) * of_logits[example, output]
            store(own, start, slopes)
