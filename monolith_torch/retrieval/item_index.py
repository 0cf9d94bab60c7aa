"""The embeddings of a model's catalogue, kept up to date as its rows and weights change."""

from collections.abc import Sequence

import numpy as np
import torch

from monolith_torch.features.batch import Batch
from monolith_torch.models.retrieval.base import RetrievalModel
from monolith_torch.nn.retrieval.packing import lengths_in
from monolith_torch.retrieval.embedding import embed_items, embed_queries
from monolith_torch.retrieval.excluded import Excluded
from monolith_torch.retrieval.search import Top, search_among
from monolith_torch.retrieval.vectors import VectorIndex
from monolith_torch.table.change import Change
from monolith_torch.table.ids import distinct_ids

_ITEMS_AT_ONCE = 8192
_NO_IDS = np.empty(0, np.int64)
# How an item's id can be handed out: as any language's number, as a 64-bit integer, or only as text.
SMALL_INTEGER, LARGE_INTEGER, TEXT = range(3)


class ItemIndex:
    """A searchable index of the items of a model in `eval` mode. It is not thread-safe.

    A change to an item's own rows takes effect at once. A change to something that items share, such as a
    genre's row or the tower's weights, leaves the index stale until `upkeep` has embedded every item again.
    """

    def __init__(self, model: RetrievalModel, index: str = "exact") -> None:
        self._model, self._catalogue = model, model.catalogue
        dim = embed_items(self._model, np.zeros(1, np.int64))[0].shape[1]
        self._items = VectorIndex(dim, 2, is_approximate=index == "approximate")
        self._weights, self._due, self._has_moved = self._tower_weights(), _NO_IDS, True
        self._additions = self._catalogue.additions
        self._derived: dict[str, np.ndarray] = {}
        self.catch_up()

    def __len__(self) -> int:
        return len(self._items)

    @property
    def is_stale(self) -> bool:
        return self._has_moved or len(self._due) > 0

    @property
    def spelling(self) -> int:
        """The form in which every item's id can be returned: `SMALL_INTEGER`, `LARGE_INTEGER` or `TEXT`."""
        if "spelling" not in self._derived:
            self._derived["spelling"] = self._items.notes[:, -1].max(initial=SMALL_INTEGER)
        return int(self._derived["spelling"])

    def apply(self, changes: Sequence[Change]) -> None:
        """Update the index, after the model has loaded these changes and any new dense weights."""
        model, own = self._model, list[np.ndarray]()
        rows, item = model.tables.rows, model.sides.item
        readers = {rows.keys[c.name]: set(c.features) - set(model.query_dims) for c in rows.configs.values()}
        if rows.configs[model.item_table].hashing:  # its rows do not go by the items' ids
            del readers[rows.keys[model.item_table]]
        for change in changes:
            of_items = {item} if change.table == self._catalogue.key else readers.get(change.table, {""})
            self._has_moved |= bool(of_items - {item})
            if item in of_items:
                own += [change.ids, change.removed, *([self._items.ids.copy()] if change.replaces else [])]
        weights = self._tower_weights()
        self._has_moved |= not all(map(torch.equal, weights, self._weights))
        self._weights, ids = weights, distinct_ids(own)
        for start in range(0, len(ids), _ITEMS_AT_ONCE):
            self._refresh(ids[start : start + _ITEMS_AT_ONCE], is_sweep=False)

    def _notice_additions(self) -> None:
        """Index the items that were added directly to this model, and so are in no delta."""
        if self._additions != self._catalogue.additions:
            self._additions, self._has_moved = self._catalogue.additions, True
            self.catch_up()

    def upkeep(self) -> bool:
        """Embed one chunk of the stale items again. True if more are left."""
        if self._has_moved and not len(self._due):
            self._due, self._has_moved = self._catalogue.ids(), False
        if len(self._due):
            self._refresh(self._due[:_ITEMS_AT_ONCE], is_sweep=True)
            self._due = self._due[_ITEMS_AT_ONCE:]
            if len(self._due):
                return True
            self._items.recode_all()
        self._items.upkeep()
        return self.is_stale

    def catch_up(self) -> None:
        while self.upkeep():
            pass
        self._items.upkeep(wait=True)

    def top_for(self, queries: Batch, k: int, excluded: Excluded, allowed: np.ndarray | None = None) -> Top:
        """The best items for each query. A query with no known feature gets the recently popular ones."""
        self._notice_additions()
        return self._top(*embed_queries(self._model, queries), k, excluded, allowed)

    def similar_to(self, ids: np.ndarray, k: int, excluded: Excluded, allowed: np.ndarray | None) -> Top:
        self._notice_additions()
        vectors, are_known = embed_items(self._model, ids)
        vectors[:, -1] = 0
        return self._top(vectors, are_known, k, excluded, allowed)

    def popular(
        self, k: int, excluded: Excluded, allowed: np.ndarray | None = None, *, of: str = "late"
    ) -> Top:
        """The most popular items: `of="late"` as the model's scores weigh it, or "all" by total positives."""
        if of not in self._derived:
            self._derived[of] = (
                self._items.vectors[:, -1] if of == "late" else self._items.notes[:, 0]
            ).copy()
        rows = np.arange(len(self)) if allowed is None else self._items.rows_of(allowed)
        scores = self._derived[of][rows]
        if (spare := len(rows) - k - excluded.longest) > 0:
            rows = rows[scores >= np.partition(scores, spare)[spare]]
        return Top.of(self._derived[of][None, rows], self._items.ids[None, rows], k, excluded)

    def _top(
        self,
        vectors: np.ndarray,
        are_known: np.ndarray,
        k: int,
        excluded: Excluded,
        allowed: np.ndarray | None,
    ) -> Top:
        top, known, others = Top.empty(len(vectors), k), np.flatnonzero(are_known), np.flatnonzero(~are_known)
        if len(others):
            top.set(others, self.popular(k, excluded.take(others), allowed))
        if len(known):
            vectors = vectors[known]
            found = self._items.search(
                vectors, 2 * k + 16 if self.is_stale else k, excluded.take(known), allowed
            )
            top.set(known, self._scored_anew(vectors, found, k) if self.is_stale else found)
        return top

    def _scored_anew(self, queries: np.ndarray, found: Top, k: int) -> Top:
        """Rescore the candidates of a stale index, so that the results are the current model's."""
        ids, places = np.unique(found.ids, return_inverse=True)
        vectors, are_known = embed_items(self._model, ids)
        places = places.reshape(found.ids.shape)
        rows = np.where(found.found & are_known[places], places, -1)
        return search_among(queries, vectors, rows, found.ids, k, Excluded.nothing(len(queries)))

    def _refresh(self, ids: np.ndarray, is_sweep: bool) -> None:
        seen, are_listed = self._catalogue.frequencies(ids)
        vectors, is_kept = embed_items(self._model, ids, seen)
        is_kept &= are_listed
        is_text = lengths_in(self._catalogue.kept(ids)[self._catalogue.id_column]) > 0
        spellings = np.where(is_text, TEXT, (np.abs(ids.astype(np.float64)) >= 2**53) * LARGE_INTEGER)
        put = self._items.put_uncoded if is_sweep else self._items.put
        put(ids[is_kept], vectors[is_kept], np.column_stack([seen.positives, spellings])[is_kept])
        self._items.remove(ids[~is_kept])
        self._derived.clear()

    def _tower_weights(self) -> list[torch.Tensor]:
        model = self._model
        modules = [model.item_tower, *([model.standardize] if model.features.item_side.numbers else [])]
        weights = [
            each.detach().clone() for part in modules for each in (*part.parameters(), *part.buffers())
        ]
        return [*weights, torch.tensor(self._catalogue.census)]
