"""From distinct rows to a vector for each bag, and the gradient back.

Table `t` has features `table_features[t] : table_features[t + 1]`, and its distinct rows begin at
`row_offsets[t]`. Feature `f` has bags `feature_bags[f] : feature_bags[f + 1]`, pooled by `modes[f]`. Bag `b`
has ids `bag_offsets[b] : bag_offsets[b + 1]`, or id `b` alone where `bag_offsets` is empty. `inverse` gives
each id's place among its table's rows. The i-th bag of feature `f` is vector `places[f] + i * stride`.
"""

import numpy as np

from monolith_torch.kernels.compiler import inlined
from monolith_torch.kernels.intrinsics.memory import AHEAD, part, prefetch_row
from monolith_torch.kernels.intrinsics.openmp import parallel_kernel
from monolith_torch.kernels.intrinsics.simd import SIMD_WIDTH, load, splat, store
from monolith_torch.kernels.layout import SQRTN, SUM


@inlined
def members_of(bag_offsets: np.ndarray, bag: np.uint64, mode: int) -> tuple[np.uint64, np.uint64, float]:
    """Where a bag's ids begin and end, and what their sum is scaled by."""
    if len(bag_offsets) == 0:
        return bag, bag + np.uint64(1), 1.0
    begin, end = bag_offsets[bag], bag_offsets[bag + np.uint64(1)]
    scale = 1.0 if mode == SUM or end - begin <= 1 else 1.0 / (end - begin)
    return np.uint64(begin), np.uint64(end), np.sqrt(scale) if mode == SQRTN else scale


@parallel_kernel
def pool(
    first: int,
    last: int,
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
    """Pool the segment of `rows` that begins at `column` into `vectors`."""
    dim = vectors.shape[1]
    for table in range(first, last):
        own_rows = rows[row_offsets[table] : row_offsets[table + 1]]
        for feature in range(table_features[table], table_features[table + 1]):
            place, mode = places[feature], modes[feature]
            for bag in range(feature_bags[feature], feature_bags[feature + 1]):
                prefetch_row(vectors, place + AHEAD * stride)
                begin, end, scale = members_of(bag_offsets, np.uint64(bag), mode)
                for start in range(0, dim, SIMD_WIDTH):
                    summed = splat(0.0)
                    for member in range(begin, end):
                        summed = summed + load(part(own_rows[np.uint32(inverse[member])], column, dim), start)
                    store(vectors[np.uint64(place)], start, summed * scale)
                place += stride


@parallel_kernel
def unpool(
    first: int,
    last: int,
    table_features: np.ndarray,
    modes: np.ndarray,
    row_offsets: np.ndarray,
    feature_bags: np.ndarray,
    bag_offsets: np.ndarray,
    inverse: np.ndarray,
    places: np.ndarray,
    stride: int,
    vector_gradients: np.ndarray,
    row_gradients: np.ndarray,
) -> None:
    """Sum the gradients of the vectors into those of the rows."""
    dim = row_gradients.shape[1]
    for table in range(first, last):
        own_rows = row_gradients[row_offsets[table] : row_offsets[table + 1]]
        own_rows.reshape(-1)[:] = 0.0
        for feature in range(table_features[table], table_features[table + 1]):
            place, mode = places[feature], modes[feature]
            for bag in range(feature_bags[feature], feature_bags[feature + 1]):
                prefetch_row(vector_gradients, place + AHEAD * stride)
                begin, end, scale = members_of(bag_offsets, np.uint64(bag), mode)
                for start in range(0, dim, SIMD_WIDTH):
                    gradient = load(part(vector_gradients[np.uint64(place)], 0, dim), start) * scale
                    for member in range(begin, end):
                        row = own_rows[np.uint32(inverse[member])]
                        store(row, start, load(row, start) + gradient)
                place += stride
