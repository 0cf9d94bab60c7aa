"""A mutable vector index. An update takes time in proportion to the number of its ids."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from monolith_torch.errors import InputError
from monolith_torch.retrieval.excluded import Excluded
from monolith_torch.retrieval.quantized import LEAST_ITEMS, QuantizedIndex, head_size, load_faiss
from monolith_torch.retrieval.search import Top, search_all, search_among
from monolith_torch.table.ids import distinct_ids
from monolith_torch.table.memory.cuckoo_map import CuckooMap
from monolith_torch.table.memory.region import Region

# How many candidates the codes give for the exact scores to choose from.
_LEAST_DEPTH, _DEPTH_FOR_EACH = 96, 16


def check_index(index: str) -> None:
    if index not in ("exact", "approximate"):
        raise InputError(f"index={index} must be exact or approximate")
    if index == "approximate":
        load_faiss()


class VectorIndex:
    """Dense arrays in which each id has `dim` searched floats and `notes` floats of side data.

    The last dimension is an item's popularity. Quantization would lose its long tail, so an approximate index
    keeps the most popular items apart as its `_head`, and searches those exactly.
    """

    def __init__(self, dim: int, notes: int = 0, *, is_approximate: bool = False) -> None:
        self.places, self._is_approximate = CuckooMap(), is_approximate
        self._regions, self._widths = (Region(), Region(), Region()), (dim, notes)
        self._codes: QuantizedIndex | None = None
        self._building: Future[QuantizedIndex] | None = None
        self._changed: list[np.ndarray] = []  # since that began
        self._are_codes_stale = False
        self._head: VectorIndex | None = None

    def __len__(self) -> int:
        return len(self.places)

    @property
    def ids(self) -> np.ndarray:
        return self._regions[0].view((len(self),), np.int64)

    @property
    def vectors(self) -> np.ndarray:
        return self._regions[1].view((len(self), self._widths[0]), np.float32)

    @property
    def notes(self) -> np.ndarray:
        return self._regions[2].view((len(self), self._widths[1]), np.float32)

    def put(self, ids: np.ndarray, vectors: np.ndarray, notes: np.ndarray | float = 0) -> None:
        """Add or replace distinct ids."""
        self.put_uncoded(ids, vectors, notes)
        self._recode(ids)

    def put_uncoded(self, ids: np.ndarray, vectors: np.ndarray, notes: np.ndarray | float = 0) -> None:
        """As `put`, without updating the quantized codes. For bulk changes, followed by `recode_all`."""
        rows = self.places.find(ids)
        is_new = rows < 0
        rows[is_new] = len(self) + np.arange(np.count_nonzero(is_new))
        self.places.insert(ids[is_new], rows[is_new])
        for region, size in zip(self._regions, (8, 4 * self._widths[0], 4 * self._widths[1]), strict=True):
            region.reserve(len(self) * size)
        self.ids[rows], self.vectors[rows], self.notes[rows] = ids, vectors, notes
        if self._head:
            rows = self._head.places.find(ids)
            self._head.vectors[rows[rows >= 0]] = vectors[rows >= 0]

    def remove(self, ids: np.ndarray) -> None:
        """The last rows fill the gaps."""
        rows = self.places.find(ids)
        rows, left = rows[rows >= 0], len(self) - np.count_nonzero(rows >= 0)
        gaps, moved = rows[rows < left], np.delete(np.arange(left, len(self)), rows[rows >= left] - left)
        for column in (self.ids, self.vectors, self.notes):
            column[gaps] = column[moved]
        self.places.erase(ids)
        self.places.insert(self.ids[gaps], gaps)
        self._recode(ids)

    def recode_all(self) -> None:
        self._are_codes_stale = True

    def upkeep(self, *, wait: bool = False) -> None:
        """Start rebuilding the quantized codes on a thread if they are stale, and adopt them when ready."""
        is_due = self._codes is None or self._are_codes_stale or self._codes.is_worn
        is_due |= len(self._head or ()) > 3 * head_size(len(self))
        if self._is_approximate and is_due and not self._building and len(self) >= LEAST_ITEMS:
            builder, self._are_codes_stale = ThreadPoolExecutor(1, "index"), False
            self._building = builder.submit(QuantizedIndex, self.ids.copy(), self.vectors.copy())
            builder.shutdown(wait=False)
        if (building := self._building) and (wait or building.done()):
            changed, self._building, self._changed = self._changed, None, []
            self._codes, self._head = building.result(), VectorIndex(self._widths[0])
            self._recode(distinct_ids([self._codes.left_out, *changed]))

    def search(
        self, queries: np.ndarray, k: int, excluded: Excluded, allowed: np.ndarray | None = None
    ) -> Top:
        """The best `k` of all ids, or of the distinct ids that are `allowed`."""
        if allowed is not None:
            rows = self.rows_of(allowed)
            return search_all(queries, self.vectors[rows], self.ids[rows], k, excluded)
        depth = _LEAST_DEPTH + _DEPTH_FOR_EACH * k + excluded.longest
        if self._codes is None or self._head is None or depth > len(self) // 100:
            return search_all(queries, self.vectors, self.ids, k, excluded)
        top = Top.empty(len(queries), k)
        for own in np.array_split(np.arange(len(queries)), 1 + len(queries) * depth // 2**20):
            ids, is_current = self._codes.search(queries[own], depth)
            rows = np.where(is_current, self.places.find(ids), -1)
            top.set(own, search_among(queries[own], self.vectors, rows, ids, k, excluded.take(own)))
        head = self._head.search(queries, k, excluded)
        top.merge(slice(None), head.scores, head.ids, excluded)
        if len(short := np.flatnonzero(~top.found[:, -1])):  # their candidates have all gone since
            top.set(short, search_all(queries[short], self.vectors, self.ids, k, excluded.take(short)))
        return top

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        """The rows of those ids that are in the index."""
        rows = self.places.find(ids)
        return rows[rows >= 0]

    def _recode(self, ids: np.ndarray) -> None:
        if self._building:
            self._changed.append(ids)
        if self._codes and self._head is not None and len(ids):
            rows = self.rows_of(ids)
            self._codes.remove(ids)
            self._head.remove(ids)
            ids, vectors = self.ids[rows], self.vectors[rows]
            is_head = self._codes.add(ids, vectors)
            self._head.put(ids[is_head], vectors[is_head])
