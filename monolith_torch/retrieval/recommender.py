"""From raw queries to recommendations, with the items spelled as in the data."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from monolith_torch.data.dataset import Dataset
from monolith_torch.errors import InputError
from monolith_torch.features import Features, Ragged
from monolith_torch.features.batch import Batch
from monolith_torch.features.pipeline import NO_GROUP
from monolith_torch.metrics.top_k import check_k
from monolith_torch.models.retrieval.base import RetrievalModel
from monolith_torch.retrieval.excluded import Excluded
from monolith_torch.retrieval.item_index import TEXT, ItemIndex
from monolith_torch.retrieval.item_lists import as_log, item_ids, listed
from monolith_torch.retrieval.search import Top
from monolith_torch.retrieval.seen import SeenItems, seen_by
from monolith_torch.table.ids import distinct_ids

_RESULTS_AT_ONCE = 1 << 16


class SecondStage(Protocol):
    """A ranker, which reorders each query's first `candidates`."""

    candidates: int

    def query_features(self, model: RetrievalModel) -> Features: ...

    def score(self, pairs: pa.Table) -> np.ndarray: ...


class Recommender:
    def __init__(
        self, model: RetrievalModel, index: str = "exact", ranker: SecondStage | None = None
    ) -> None:
        self.model, self.index, self._ranker = model, ItemIndex(model, index), ranker
        self.watch: Callable[[pa.Table, pa.Table], None] | None = None  # sees queries, raw and encoded

    @property
    def features(self) -> Features:
        """The features that are read from a query."""
        return self._ranker.query_features(self.model) if self._ranker else self.model.features.query_side

    def depth(self, k: int) -> int:
        """How many candidates are retrieved for a query that is to get `k` items."""
        return max(k, self._ranker.candidates) if self._ranker else k

    def recommend(
        self,
        queries: Any = None,
        k: int = 10,
        *,
        exclude: Any = None,
        allowed: Any = None,
        similar_to: Any = None,
    ) -> pa.Table:
        """See `Predictor.recommend`."""
        check_k(k)
        own = self.model.features
        if (queries is None) == (similar_to is None):
            raise InputError("recommend takes either queries, or the items that are to be `similar_to`")
        allowed = None if allowed is None else distinct_ids([item_ids(allowed, "allowed", own).ids])
        if similar_to is not None:
            return self.similar(item_ids(similar_to, "similar_to", own), k, exclude, allowed)
        features = self.features
        if isinstance(queries, Dataset):
            raw = list(queries.with_features(features).raw())
        else:
            features.past.check_request(queries, features)
            raw = [features.tabulate(queries)]
        for name in (
            n for n in features.columns if n not in own.query_side.columns and n not in raw[0].column_names
        ):
            raise InputError(
                f"the ranker reads {name!r}, which the queries lack. If it is an item's, the retrieval model "
                "must have it among its item_features, or the ranker must look it up in a side table"
            )
        return self.for_queries(raw, k, None if exclude is None else as_log(exclude, queries, own), allowed)

    def for_queries(
        self, blocks: list[pa.Table], k: int, exclude: Any, allowed: np.ndarray | None
    ) -> pa.Table:
        """`blocks` have the raw columns of `features`, and `allowed` ids are distinct."""
        model, side, count = self.model, self.model.features.query_side, sum(map(len, blocks))
        by_place = (
            None if isinstance(exclude, SeenItems) else Excluded.of(*listed(exclude, count, side), count)
        )
        depth, top = self.depth(k), Top.empty(count, k)
        for numbers, raw, encoded in _in_parts(blocks, self.features, max(1, _RESULTS_AT_ONCE // depth)):
            batch = Batch.from_arrow(side, encoded)
            if self.watch:
                self.watch(raw, encoded)
            if by_place is None:
                excluded = seen_by(batch.ragged(str(model.sides.user)).firsts(NO_GROUP), [exclude])
            else:
                excluded = by_place.take(numbers)
            found = self.index.top_for(batch, depth, excluded, allowed)
            top.set(numbers, self._reranked(raw, found, k))
        return self._table(top)

    def similar(self, items: Ragged, k: int, exclude: Any, allowed: np.ndarray | None) -> pa.Table:
        if len(items.ids) < len(items):
            raise InputError(f"similar_to[{items.lengths.argmin()}] is missing or empty")
        numbers, ids = listed(exclude, len(items), self.model.features)
        excluded = Excluded.of(np.append(numbers, items.rows), np.append(ids, items.ids), len(items))
        return self._table(self.index.similar_to(items.ids.copy(), k, excluded, allowed))

    def _reranked(self, queries: pa.Table, found: Top, k: int) -> Top:
        if self._ranker is None:
            return found
        numbers, places = np.nonzero(found.found)
        pairs = self.model.catalogue.raw(found.ids[numbers, places])
        for name in set(queries.column_names) - set(pairs.column_names):
            pairs = pairs.append_column(name, queries[name].take(numbers))
        found.scores[numbers, places] = self._ranker.score(pairs)
        order = np.argsort(-found.scores, axis=1, kind="stable")[:, :k]  # a tie keeps the first stage's order
        return Top(*(np.take_along_axis(each, order, axis=1) for each in (found.ids, found.scores)))

    def _table(self, top: Top) -> pa.Table:
        queries, places = np.nonzero(top.found)
        ids, catalogue = top.ids[queries, places], self.model.catalogue
        items = pa.array(ids)
        if self.index.spelling == TEXT:
            items = catalogue.raw(ids)[catalogue.id_column].cast(pa.large_binary())
            with suppress(pa.ArrowInvalid):  # ids that are not UTF-8 stay bytes
                items = items.cast(pa.large_string())
        columns = [queries, places + 1, items, top.scores[queries, places]]
        return pa.table(columns, ["query", "rank", self.model.sides.item, "score"])


def _in_parts(
    blocks: Iterable[pa.Table], features: Features, size: int
) -> Iterator[tuple[np.ndarray, pa.Table, pa.Table]]:
    """Split the queries into chunks. Each has its query numbers, raw columns and encoded columns."""
    before = 0
    for raw in blocks:
        encoded = features.encode(raw, labelled=False)
        for start in range(0, len(raw), size):
            part = raw.slice(start, size)
            yield before + start + np.arange(len(part)), part, encoded.slice(start, size)
        before += len(raw)
