"""How many of a query's positives are among the first k of the whole catalogue, and how far up."""

from abc import abstractmethod
from typing import Self

import numpy as np

from monolith_torch.errors import InputError
from monolith_torch.metrics.metric import MeanMetric, Metric, Scored

MOST_K = 1000
RETRIEVAL = "retrieval"


def check_k(k: object, name: str = "k") -> None:
    if isinstance(k, bool) or not isinstance(k, int | np.integer) or not 1 <= k <= MOST_K:
        raise InputError(f"{name}={k!r} must be a whole number from 1 to {MOST_K:,}")


class TopK(Metric):
    """The base of retrieval metrics: a mean over queries, in which a repeated item counts once.

    Its `outputs` are each positive's rank, from 0, by the model and by popularity. With `popular`, it scores
    the ranks by popularity.
    """

    kinds = (RETRIEVAL,)
    family: str

    def __init__(self, k: int = 10, popular: bool = False) -> None:
        check_k(k)
        self.k, self.popular, self.name = k, popular, f"{'popular_' * popular}{self.family}@{k}"
        self.higher_is_better = None if popular else True
        self._parts: list[tuple[np.ndarray, ...]] = []

    @abstractmethod
    def gains(self, ranks: np.ndarray) -> np.ndarray:
        """What a positive at each of these ranks is worth."""

    @abstractmethod
    def most(self, positives: np.ndarray) -> np.ndarray:
        """What the gains of a query with so many positives are divided by."""

    def update(self, scored: Scored) -> None:
        assert scored.groups is not None and scored.items is not None
        ranks = np.minimum(scored.outputs[:, int(self.popular)], self.k).astype(np.int16)
        self._parts.append((scored.groups, scored.items, ranks, scored.weights.astype(np.float32)))

    def merge(self, other: Self) -> None:
        self._parts += other._parts

    def compute(self) -> float | None:
        if not self._parts:
            return None
        queries, items, ranks, weights = map(np.concatenate, zip(*self._parts, strict=True))
        order = np.lexsort((items, queries))
        queries, items = queries[order], items[order]
        is_first = np.concatenate([[True], queries[1:] != queries[:-1]])
        is_distinct = is_first | np.concatenate([[True], items[1:] != items[:-1]])
        owners, ranks = is_first.cumsum() - 1, ranks[order]
        gains = np.bincount(owners, self.gains(ranks) * (ranks < self.k) * is_distinct)
        positives = np.bincount(owners[is_distinct])
        means = np.bincount(owners, weights[order]) / np.bincount(owners)
        return float(np.average(gains / self.most(positives), weights=means))


class Recall(TopK):
    """The fraction of a query's positives that are in its top `k` of the catalogue, named "recall@k".

    It is averaged over queries.

    Args:
        k: The number of top items, from 1 to 1,000.
        popular: Whether to score the most popular items, as a baseline, instead of the model's.

    Raises:
        InputError: `k` is out of range.
    """

    name = family = "recall"

    def gains(self, ranks: np.ndarray) -> np.ndarray:
        return np.ones(len(ranks))

    def most(self, positives: np.ndarray) -> np.ndarray:
        return positives


class Ndcg(TopK):
    """The normalized discounted cumulative gain of a query's top `k` items, named "ndcg@k".

    A positive at rank `r`, counted from 1, gains `1 / log2(r + 1)`. The sum is divided by that of the best
    possible order, and averaged over queries.

    Args:
        k: The number of top items, from 1 to 1,000.
        popular: Whether to score the most popular items, as a baseline, instead of the model's.

    Raises:
        InputError: `k` is out of range.
    """

    name = family = "ndcg"

    def gains(self, ranks: np.ndarray) -> np.ndarray:
        return 1 / np.log2(ranks + 2.0)

    def most(self, positives: np.ndarray) -> np.ndarray:
        return self.gains(np.arange(self.k)).cumsum()[np.minimum(positives, self.k) - 1]


class SoftmaxLoss(MeanMetric):
    """Of training steps, whose `outputs` are each positive's loss among its sampled negatives."""

    name, higher_is_better, kinds = "softmax_loss", False, ()

    def values(self, scored: Scored) -> np.ndarray:
        return scored.outputs
