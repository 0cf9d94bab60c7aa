"""Scoring items, and keeping each query's best items, as their scores come by in blocks."""

import numpy as np

from monolith_torch.kernels.compiler import inlined, kernel
from monolith_torch.kernels.intrinsics.memory import AHEAD, prefetch_row
from monolith_torch.kernels.intrinsics.openmp import parallel_kernel
from monolith_torch.kernels.intrinsics.simd import SIMD_WIDTH, load, splat, total

_RUN = 64  # scores that are passed over at once if none can enter


@inlined
def _holds(ids: np.ndarray, low: int, high: int, id_: int) -> bool:
    end = high
    while low < high:
        middle = (low + high) // 2
        if ids[middle] < id_:
            low = middle + 1
        else:
            high = middle
    return low < end and ids[low] == id_


@inlined
def _beats(score: float, id_: int, other_score: float, other_id: int) -> bool:
    """A tie goes to the lower id, so that the order in which items lie does not matter."""
    return score > other_score or (score == other_score and id_ < other_id)


@parallel_kernel
def keep_best(
    first: int,
    stop: int,
    scores: np.ndarray,
    ids: np.ndarray,
    excluded: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    best_scores: np.ndarray,
    best_ids: np.ndarray,
) -> None:
    """Merge [queries, n] scores into the best so far, which are in order and begin as minus infinity.

    `scores` and `ids` may have one row for all queries. Each query's `excluded` ids are sorted.
    """
    last = best_scores.shape[1] - 1
    for query in range(first, stop):
        row, own = scores[min(query, len(scores) - 1)], ids[min(query, len(ids) - 1)]
        top, top_ids = best_scores[query], best_ids[query]
        for start in range(0, len(row), _RUN):
            run, bar, may_enter = row[start : start + _RUN], top[last], False
            for at in range(len(run)):
                may_enter |= run[np.uint64(at)] >= bar
            for at in range(len(run) if may_enter else 0):
                score, id_ = run[at], own[start + at]
                if not _beats(score, id_, top[last], top_ids[last]):
                    continue
                if _holds(excluded, starts[query], stops[query], id_):
                    continue
                place = last
                while place and _beats(score, id_, top[place - 1], top_ids[place - 1]):
                    top[place], top_ids[place] = top[place - 1], top_ids[place - 1]
                    place -= 1
                top[place], top_ids[place] = score, id_


@parallel_kernel
def score_one(
    first: int, stop: int, bounds: np.ndarray, query: np.ndarray, items: np.ndarray, scores: np.ndarray
) -> None:
    """For one query, which waits for memory and not for arithmetic. `bounds` cut the items into runs."""
    for row in range(bounds[first], bounds[stop]):
        prefetch_row(items, min(row + AHEAD, len(items) - 1))
        item, sums = items[np.uint64(row)], splat(0.0)
        for start in range(0, len(query), SIMD_WIDTH):
            sums = sums + load(item, start) * load(query, start)
        scores[np.uint64(row)] = total(sums)


@kernel
def find_excluded(
    ids: np.ndarray, excluded: np.ndarray, starts: np.ndarray, stops: np.ndarray, out: np.ndarray
) -> None:
    for query in range(len(out)):
        out[query] = _holds(excluded, starts[query], stops[query], ids[query])
