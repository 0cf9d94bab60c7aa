"""The rank of each positive in the whole catalogue, from which retrieval metrics are computed."""

import functools
import logging
from collections.abc import Sequence

import numpy as np
import torch

from monolith_torch.features.batch import Batch
from monolith_torch.features.pipeline import NO_GROUP
from monolith_torch.metrics.top_k import TopK
from monolith_torch.models.retrieval.base import RetrievalModel
from monolith_torch.retrieval.item_index import ItemIndex
from monolith_torch.retrieval.search import Top
from monolith_torch.retrieval.seen import SeenItems, seen_by
from monolith_torch.tasks.evaluation import Evaluation
from monolith_torch.tasks.queries import query_keys

logger = logging.getLogger(__name__)

_USUAL_REPEATS = 1 / 3


class Ranks:
    """Maps a batch to `[batch, 2]`: each positive's rank from 0, by the model and by all-time popularity.

    A rank beyond the largest k of the metrics is infinity. A row that is not a positive has NaN, and so has
    one whose item is among its user's `seen` items, since that could not be recommended.
    """

    def __init__(
        self, model: RetrievalModel, index: ItemIndex, evaluation: Evaluation, seen: Sequence[SeenItems]
    ) -> None:
        self._model, self._index, self._seen, self._tasks = model, index, seen, evaluation.tasks
        metrics = [each for by_name in evaluation.metrics.values() for each in by_name.values()]
        self._k = max((each.k for each in metrics if isinstance(each, TopK)), default=1)

    def __call__(self, batch: Batch) -> torch.Tensor:
        features, sides = self._model.features, self._model.sides
        ranks = np.full((len(batch), 2), np.nan, np.float32)
        if len(rows := np.flatnonzero(self._tasks.are_positive(batch))):
            _, firsts, queries = np.unique(query_keys(features, batch)[rows], True, True)
            asked, items = batch.take(rows[firsts]), batch.ragged(sides.item).firsts(NO_GROUP)[rows]
            users = asked.ragged(sides.user).firsts(NO_GROUP) if sides.user else firsts
            seen = seen_by(users, self._seen)
            tops = self._index.top_for(asked, self._k, seen), self._index.popular(self._k, seen, of="all")
            ranks[rows] = np.column_stack([_rank_in(top, queries, items) for top in tops])
            ranks[repeats := rows[seen.take(queries).holds(items)]] = np.nan
            if len(repeats) > _USUAL_REPEATS * len(rows):
                _warn_of_repeats(sides.user, sides.item)
        return torch.from_numpy(ranks)


@functools.cache
def _warn_of_repeats(user: str | None, item: str) -> None:
    logger.warning(
        "Over a third of the scored positives are left out of the metrics, because the same %s has seen the "
        "same %s before. If items are meant to repeat, or %r is not a user, set exclude_seen=false, or pass "
        "no `seen`.",
        *(user, item, user),
    )


def _rank_in(top: Top, queries: np.ndarray, items: np.ndarray) -> np.ndarray:
    hits = (top.ids[queries] == items[:, None]) & top.found[queries]
    return np.where(hits.any(axis=1), hits.argmax(axis=1), np.inf)
