"""The items to exclude from each query's results."""

from dataclasses import dataclass

import numpy as np

from monolith_torch.kernels.retrieval.top_k import find_excluded


@dataclass(frozen=True)
class Excluded:
    """Query `i` has the sorted `ids[starts[i] : stops[i]]`. The queries of one user share theirs."""

    ids: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, queries: np.ndarray, ids: np.ndarray, count: int) -> "Excluded":
        """From pairs of an id and the number of one of `count` queries."""
        lengths, order = np.bincount(queries, minlength=count), ids.argsort()
        order = order[queries[order].astype(np.min_scalar_type(count)).argsort(kind="stable")]  # a radix sort
        return cls(ids[order], lengths.cumsum() - lengths, lengths.cumsum())

    @classmethod
    def nothing(cls, count: int) -> "Excluded":
        return cls(np.empty(0, np.int64), *np.zeros((2, count), np.int64))

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def longest(self) -> int:
        return int((self.stops - self.starts).max(initial=0))

    def take(self, queries: np.ndarray | slice) -> "Excluded":
        return Excluded(self.ids, self.starts[queries], self.stops[queries])

    def holds(self, ids: np.ndarray) -> np.ndarray:
        """Given one id for each query, whether that query excludes it."""
        find_excluded(ids, self.ids, self.starts, self.stops, are := np.empty(len(self), bool))
        return are
