"""Approximate search with faiss: product quantization at four bits a dimension, with a fast scan.

A graph index or an inverted file would read fewer items. But updating an item in a graph costs as much as
several queries, and an inverted file misses the best items of a query that lies far from all of them, as user
embeddings do.
"""

from typing import Any

import numpy as np
import torch

from monolith_torch.extras import needs_extra
from monolith_torch.table.memory.cuckoo_map import CuckooMap
from monolith_torch.table.memory.region import Region

LEAST_ITEMS = 30_000  # fewer are searched exactly in about the same time
_TRAINING_ITEMS = 4096
_MOST_ADDED = 0.25


def load_faiss() -> Any:
    with needs_extra("index", "index=approximate"):
        import faiss
    return faiss


def head_size(items: int) -> int:
    return max(2048, items // 100)


class QuantizedIndex:
    """An append-only index: an item that changes gets a new code, and its old one is ignored.

    The most popular items get no code, and are listed in `left_out`.
    """

    def __init__(self, ids: np.ndarray, vectors: np.ndarray) -> None:
        self._faiss, dim = load_faiss(), vectors.shape[1]
        self._index = self._faiss.IndexPQFastScan(dim, dim, 4, self._faiss.METRIC_INNER_PRODUCT)
        self._faiss.omp_set_num_threads(1)  # for this thread: the other cores go on answering
        self._bar = np.sort(vectors[:, -1])[-head_size(len(ids))]
        rows = np.flatnonzero(vectors[:, -1] <= self._bar)
        self._index.train(vectors[rows[:: max(1, len(rows) // _TRAINING_ITEMS)]])
        self._positions, self._ids, self._built = CuckooMap(), Region(), len(rows)
        self.left_out = ids[self.add(ids, vectors)]

    @property
    def is_worn(self) -> bool:
        """Whether so much has changed that new codes would be quicker, and fit better."""
        added, dead = self._index.ntotal - self._built, self._index.ntotal - len(self._positions)
        return max(added, dead) > _MOST_ADDED * self._built

    def add(self, ids: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Add codes, and return a mask of the items that are too popular to get one."""
        is_head = vectors[:, -1] > self._bar
        ids, vectors = ids[~is_head], vectors[~is_head]
        start, stop = self._index.ntotal, self._index.ntotal + len(ids)
        self._index.add(vectors)
        self._ids.reserve(8 * stop)
        self._ids.flat(stop, np.int64)[start:] = ids
        self._positions.insert(ids, np.arange(start, stop))
        return is_head

    def remove(self, ids: np.ndarray) -> None:
        self._positions.erase(ids)

    def search(self, queries: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
        """About `depth` ids for each query, and a mask of those that matched by their current code."""
        total = self._index.ntotal
        self._faiss.omp_set_num_threads(torch.get_num_threads())
        _, positions = self._index.search(queries, int(depth * min(total / max(len(self._positions), 1), 8)))
        ids = self._ids.flat(total, np.int64)[positions]
        return ids, (self._positions.find(ids) == positions) & (positions >= 0)
