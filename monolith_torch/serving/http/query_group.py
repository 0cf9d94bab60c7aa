"""Scoring several requests in one call of the model, which costs little more than one of them alone."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise, product
from typing import Any

import numpy as np

from monolith_torch.features.columns.raw import BadValueError
from monolith_torch.features.ragged import offsets_of
from monolith_torch.serving.http.limits import RequestLimits
from monolith_torch.serving.http.query import Query, encode
from monolith_torch.serving.predictor import Predictor
from monolith_torch.serving.replica.served_replica import ServedReplica

# The first of a group waits for all of it, and a larger one would save little more.
_MOST_ROWS, _MOST_BYTES = 2048, 1 << 20


class QueryGroup:
    """Queries to score within one `turn`.

    One that gets no scores here is then scored alone, which raises its own error.
    """

    def __init__(self, replica: ServedReplica, limits: RequestLimits) -> None:
        self._replica, self._predictor, self._limits = replica, replica.loaded.predictor, limits
        self._most_rows = min(_MOST_ROWS, limits.batch)
        self._queries: list[Query] = []
        self._rows = self._bytes = 0

    def has_room(self, size: int) -> bool:
        return self._rows < self._most_rows and self._bytes + size < _MOST_BYTES and self._may_share

    def add(self, query: Query) -> None:
        self._rows, self._bytes = self._rows + query.rows, self._bytes + query.size
        if query.rows and self._rows <= self._most_rows and self._bytes <= _MOST_BYTES:
            self._queries.append(query)

    def score(self) -> dict[Query, np.ndarray]:
        """The scores of the queries that could be batched. Raises only if a serving shard does not answer."""
        if len(self._queries) < 2:
            return {}
        try:
            return self._score(
                [each for each in self._queries if each.can_be_merged(self._predictor.features)]
            )
        except ConnectionError:
            raise
        except Exception:
            return {}

    @cached_property
    def _may_share(self) -> bool:
        # A catalogue pulls rows in ways of its own, which hide each request's ids.
        return is_all_built_in(self._predictor) and not self._predictor.features.sides

    def _score(self, queries: Sequence[Query]) -> dict[Query, np.ndarray]:
        if len(queries) < 2:
            return {}
        features, starts = self._predictor.features, offsets_of(np.array([each.rows for each in queries]))
        self._limits.check_answer(starts[-1], self._predictor.outputs[-1].columns.stop)
        columns: dict[str, list[Any]] = {name: [] for query in queries for name in query.columns}
        for query, (name, values) in product(queries, columns.items()):
            values += query.values(name) if name in query.columns else [None] * query.rows
        try:
            examples = encode(features, columns)
        except BadValueError as error:
            bad = queries[int(starts.searchsorted(error.row, side="right")) - 1]
            return self._score([each for each in queries if each is not bad])
        scores = self._replica.predict_for_requests(examples, starts)
        return {each: scores[start:end] for each, (start, end) in zip(queries, pairwise(starts), strict=True)}


def is_all_built_in(predictor: Predictor) -> bool:
    """Whether the model, tasks and features are all built in. Custom ones may be slow, or mix rows."""
    parts = (predictor.model, *predictor.tasks, *predictor.features.ids, *predictor.features.numbers)
    return all(kind.__module__.startswith("monolith_torch.") for kind in set(map(type, parts)))
