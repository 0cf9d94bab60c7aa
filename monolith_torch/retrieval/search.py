"""Exact search: a matrix product for a block of items at a time, which stays in the processor's cache."""

from dataclasses import dataclass

import numpy as np
import torch

from monolith_torch.kernels.retrieval.top_k import keep_best, score_one
from monolith_torch.retrieval.excluded import Excluded
from monolith_torch.table.threads import spread

_QUERIES_AT_ONCE, _SCORES_A_THREAD, _FLOATS_AT_ONCE = 1024, 1 << 18, 1 << 22
_SCORES_FOR_AN_ID = 32  # `spread` counts work in lookups


@dataclass(frozen=True)
class Top:
    """The best items: `[queries, k]` arrays, best first, padded with scores of minus infinity."""

    ids: np.ndarray
    scores: np.ndarray

    @classmethod
    def empty(cls, queries: int, k: int) -> "Top":
        return cls(np.zeros((queries, k), np.int64), np.full((queries, k), -np.inf, np.float32))

    @classmethod
    def of(cls, scores: np.ndarray, ids: np.ndarray, k: int, excluded: Excluded) -> "Top":
        """Select from `[queries, n]` scores and ids, or from `[1, n]` that all queries share."""
        top = cls.empty(len(excluded), k)
        top.merge(slice(0, len(excluded)), scores, ids, excluded)
        return top

    @property
    def found(self) -> np.ndarray:
        return self.scores > -np.inf

    def merge(self, queries: slice, scores: np.ndarray, ids: np.ndarray, excluded: Excluded) -> None:
        own = excluded.take(queries)
        scores, ids = np.ascontiguousarray(scores, np.float32), np.ascontiguousarray(ids)
        best = self.scores[queries], self.ids[queries]
        work = np.arange(len(best[0]) + 1) * (scores.shape[1] // _SCORES_FOR_AN_ID)
        spread(keep_best, work, scores, ids, own.ids, own.starts, own.stops, *best)

    def set(self, queries: np.ndarray, other: "Top") -> None:
        self.ids[queries], self.scores[queries] = other.ids, other.scores


def search_all(queries: np.ndarray, vectors: np.ndarray, ids: np.ndarray, k: int, excluded: Excluded) -> Top:
    top, items, threads = Top.empty(len(queries), k), torch.from_numpy(vectors), torch.get_num_threads()
    buffer = torch.empty(threads * _SCORES_A_THREAD, device="cpu")
    for first in range(0, len(queries), _QUERIES_AT_ONCE):
        own = slice(first, first + _QUERIES_AT_ONCE)
        asked = torch.from_numpy(queries[own])
        size = len(buffer) // len(asked)
        for start in range(0, len(ids), size):
            block = items[start : start + size]
            scores = buffer[: len(asked) * len(block)].view(len(asked), len(block))
            _multiply(asked, block, scores, threads)
            top.merge(own, scores.numpy(), ids[None, start : start + size], excluded)
    return top


def _multiply(queries: torch.Tensor, items: torch.Tensor, scores: torch.Tensor, threads: int) -> None:
    """Compute the scores. Threads split the queries or, if there is only one, the items."""
    dim = items.shape[1]
    if len(queries) == 1:
        bounds = np.arange(threads + 1) * len(items) // threads
        spread(score_one, bounds, bounds, queries[0].contiguous().numpy(), items.numpy(), scores[0].numpy())
    elif len(queries) % threads == 0:
        shared = items.T.expand(threads, dim, len(items))
        torch.bmm(queries.view(threads, -1, dim), shared, out=scores.view(threads, -1, len(items)))
    else:
        torch.mm(queries, items.T, out=scores)


def search_among(
    queries: np.ndarray, vectors: np.ndarray, rows: np.ndarray, ids: np.ndarray, k: int, excluded: Excluded
) -> Top:
    """Search each query's own candidates: `[queries, n]` `rows` of `vectors`, or -1, and their `ids`."""
    top, size = Top.empty(len(queries), k), max(1, _FLOATS_AT_ONCE // (rows.shape[1] * queries.shape[1]))
    for own in (slice(first, first + size) for first in range(0, len(queries) if len(vectors) else 0, size)):
        scores = np.einsum("qnd,qd->qn", vectors.take(rows[own], axis=0), queries[own])
        top.merge(own, np.where(rows[own] < 0, -np.inf, scores), ids[own], excluded)
    return top
