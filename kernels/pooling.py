"""From distinct rows to a vector for each bag, and the gradient back.

Table `t` has features `table_features[t] : table_features[t + 1]`, and its distinct rows begin at
`row_offsets[t]`. Feature `f` has bags `feature_bags[f] : feature_bags[f + 1]`, pooled by `modes[f]`. Bag `b`
has ids `bag_offsets[b] : bag_offsets[b + 1]`, or id `b` alone where `bag_offsets` is empty. `inverse` gives
each id's place among its table's rows. The i-th bag of feature `f` is vector `places[f] + i * stride`.
"""

import numpy as np

from monolith_torch.kernels.compiler import inlined
from monolith_torch.kernels.intrinsics.memory import AHEAD, array_at, part, prefetch_front, prefetch_row
from monolith_torch.kernels.intrinsics.openmp import first_above, parallel_kernel
from monolith_torch.kernels.intrinsics.simd import SIMD_WIDTH, load, splat, store
from monolith_torch.kernels.layout import SQRTN, SUM

_PICKED = 512


@inlined
def members_of(bag_offsets: np.ndarray, bag: np.uint64, mode: int) -> tuple[np.uint64, np.uint64, float]:
    """Where a bag's ids begin and end, and what their sum is scaled by."""
    if len(bag_offsets) == 0:
        return bag, bag + np.uint64(1), 1.0
    begin, end = bag_offsets[bag], bag_offsets[bag + np.uint64(1)]
    scale = 1.0 if mode == SUM or end - begin <= 1 else 1.0 / (end - begin)
    return np.uint64(begin), np.uint64(end), np.sqrt(scale) if mode == SQRTN else scale


@inlined
def _bag_from(bag_offsets: np.ndarray, bags: int, ids: int, position: int) -> int:
    """The first bag of the thread whose ids begin at `position`."""
    if position == ids:
        return bags
    return first_above(bag_offsets, position - 1) if len(bag_offsets) else position


@inlined
def _row_from(id_offsets: np.ndarray, row_offsets: np.ndarray, position: int) -> int:
    """The first row of that thread: as far into its table's rows as `position` is into its ids."""
    if position == id_offsets[-1]:
        return row_offsets[-1]
    table = first_above(id_offsets, position) - 1
    rows, ids = row_offsets[table + 1] - row_offsets[table], id_offsets[table + 1] - id_offsets[table]
    return row_offsets[table] + (position - id_offsets[table]) * rows // ids


@parallel_kernel
def pool(
    start: int,
    stop: int,
    table_features: np.ndarray,
    modes: np.ndarray,
    row_offsets: np.ndarray,
    feature_bags: np.ndarray,
    bag_offsets: np.ndarray,
    inverse: np.ndarray,
    places: np.ndarray,
    stride: int,
    rows: np.ndarray,
    column: int,
    vectors: np.ndarray,
) -> None:
    """Pool the segment of `rows` that begins at `column` into `vectors`. A thread has a range of the bags."""
    dim, bags, ids = vectors.shape[1], feature_bags[-1], len(inverse)
    first_bag = _bag_from(bag_offsets, bags, ids, start) if start else 0
    last_bag = _bag_from(bag_offsets, bags, ids, stop)
    for table in range(len(table_features) - 1):
        own_rows = rows[row_offsets[table] : row_offsets[table + 1]]
        for feature in range(table_features[table], table_features[table + 1]):
            first, mode = max(feature_bags[feature], first_bag), modes[feature]
            place = places[feature] + (first - feature_bags[feature]) * stride
            for bag in range(first, min(feature_bags[feature + 1], last_bag)):
                prefetch_row(vectors, place + AHEAD * stride)
                begin, end, scale = members_of(bag_offsets, np.uint64(bag), mode)
                for lane in range(0, dim, SIMD_WIDTH):
                    summed = splat(0.0)
                    for member in range(begin, end):
                        summed = summed + load(part(own_rows[np.uint32(inverse[member])], column, dim), lane)
                    store(vectors[np.uint64(place)], lane, summed * scale)
                place += stride


@inlined
def _add_singles(
    gradients: np.ndarray, inverse: np.ndarray, skipped: int, picked: np.ndarray, rows: np.ndarray
) -> None:
    """For bags of one id. Those with a row here are `picked` first, since no branch could guess them."""
    dim = rows.shape[1]
    for first in range(0, len(inverse), max(len(picked), 1)):
        count = 0
        for bag in range(first, min(first + len(picked), len(inverse))):
            picked[np.uint64(count)] = bag
            count += int(np.uint64(inverse[np.uint64(bag)] - skipped) < np.uint64(len(rows)))
        for number in range(count):
            bag = picked[np.uint64(number)]
            prefetch_front(gradients, bag + AHEAD, 4 * dim)
            row, gradient = (
                rows[np.uint64(inverse[np.uint64(bag)] - skipped)],
                part(gradients[np.uint64(bag)], 0, dim),
            )
            for lane in range(0, dim, SIMD_WIDTH):
                store(row, lane, load(row, lane) + load(gradient, lane))


@parallel_kernel
def unpool(
    start: int,
    stop: int,
    table_features: np.ndarray,
    modes: np.ndarray,
    row_offsets: np.ndarray,
    feature_bags: np.ndarray,
    bag_offsets: np.ndarray,
    inverse: np.ndarray,
    id_offsets: np.ndarray,
    addresses: np.ndarray,
    strides: np.ndarray,
    scratch: np.ndarray,
    row_gradients: np.ndarray,
) -> None:
    """Sum the gradients of the vectors into those of the rows. A thread has a range of the rows.

    Those of feature `f` begin at `addresses[f]`, and lie `strides[f]` floats apart. `scratch` has a place
    for each id.
    """
    dim = row_gradients.shape[1]
    first_row = _row_from(id_offsets, row_offsets, start) if start else 0
    last_row = _row_from(id_offsets, row_offsets, stop)
    for table in range(len(table_features) - 1):
        low, high = max(row_offsets[table], first_row), min(row_offsets[table + 1], last_row)
        if low >= high:
            continue
        own_rows, skipped = row_gradients[low:high], low - row_offsets[table]
        own_rows.reshape(-1)[:] = 0.0
        for feature in range(table_features[table], table_features[table + 1]):
            first, bags = feature_bags[feature], feature_bags[feature + 1] - feature_bags[feature]
            gradients, mode = (
                array_at(addresses[feature], (bags, strides[feature]), np.float32),
                modes[feature],
            )
            if len(bag_offsets) == 0:
                picked = scratch[start : min(start + _PICKED, stop)]
                _add_singles(gradients, inverse[first : first + bags], skipped, picked, own_rows)
                continue
            for bag in range(bags):
                prefetch_front(gradients, bag + AHEAD, 4 * dim)
                begin, end, scale = members_of(bag_offsets, np.uint64(first + bag), mode)
                for lane in range(0, dim, SIMD_WIDTH):
                    gradient = load(part(gradients[np.uint64(bag)], 0, dim), lane) * scale
                    for member in range(begin, end):
                        place = np.uint64(inverse[member] - skipped)
                        if place < np.uint64(high - low):
                            store(own_rows[place], lane, load(own_rows[place], lane) + gradient)
