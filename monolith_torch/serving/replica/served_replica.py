"""The replica behind a model server: warmed up before it is called ready, and watched for unknown ids."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

import numpy as np
import pyarrow as pa

from monolith_torch.checkpoint.saved_model import ModelOrFactory
from monolith_torch.features.batch import Batch
from monolith_torch.models import Model
from monolith_torch.nn.lookup.fused_tables import FusedTables
from monolith_torch.serving.predictor import Recommending
from monolith_torch.serving.replica.replica import Replica
from monolith_torch.serving.replica.version import Version
from monolith_torch.table.change import Change
from monolith_torch.table.distinct import find_distinct
from monolith_torch.table.local_store import LocalStore
from monolith_torch.table.store import Pulled, Store, TableIds


class ServedReplica(Replica):
    """It counts the distinct ids of each request, and those among them that have no row."""

    def __init__(
        self, source: str, model: ModelOrFactory | None, trust: bool, recommending: Recommending | None = None
    ) -> None:
        super().__init__(source, model, trust, recommending)
        self._thread = threading.local()  # its `is_following` marks lookups that belong to no request
        self._totals: dict[tuple[str, ...], np.ndarray] = {}
        self._shared_pulls: list[Pulled] | None = None
        self._has_own_rows = self.is_ready = False

    @property
    def can_answer_now(self) -> bool:
        """Whether a prediction could start now, without waiting for a delta or a shard."""
        return self.is_ready and self._has_own_rows and not self._lock.locked()

    def replace(self, version: Version, store: Store) -> None:
        with self._unwatched():
            super().replace(version, cast(Store, _Watched(store, self._count_pull)))
        self._has_own_rows = isinstance(store, LocalStore)
        if not self.is_ready:
            self._warm_up()
            self.is_ready = True

    def advance(self, version: Version, changes: Sequence[Change]) -> None:
        with self._unwatched():
            super().advance(version, changes)

    def upkeep(self, seconds: float) -> None:
        with self._unwatched():
            super().upkeep(seconds)

    def predict_for_requests(self, examples: pa.Table, starts: np.ndarray) -> np.ndarray:
        """Score several requests in one batch, within a `turn`.

        Request `i` has the rows `starts[i] : starts[i + 1]`.
        """
        predictor, pulls = self.loaded.predictor, list[Pulled]()
        self._shared_pulls = pulls  # these have an id once, however many requests hold it
        try:
            scores = predictor.predict_encoded(examples)
        finally:
            self._shared_pulls = None
        model = cast(Model, predictor.model)
        with self._unwatched():
            ids = model.ids_of(Batch.from_arrow(predictor.features, examples))
            tables = model.tables.rows.fused_tables
        for fused, pulled in list(zip(tables, pulls[len(pulls) - len(tables) :], strict=True)):
            pairs, places = _distinct_by_request(fused, ids, starts)
            self._count(pairs, pulled.found[places])
        return scores

    def ids_by_table(self) -> tuple[Counter[str], Counter[str]]:
        """How many were looked up, and how many were unknown."""
        looked_up, unknown = Counter[str](), Counter[str]()
        for tables, totals in list(self._totals.items()):
            for counter, counts in zip((looked_up, unknown), np.diff(totals).tolist(), strict=True):
                counter.update(dict(zip(tables, counts, strict=True)))
        return looked_up, unknown

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        self._thread.is_following = True
        try:
            yield
        finally:
            self._thread.is_following = False

    def _warm_up(self) -> None:
        """Kernels load on first use, which takes too long for a request."""
        with self.turn():
            predictor = self.loaded.predictor
            features = predictor.features
            vectors = dict.fromkeys(features.delimiters.keys() - features.id_columns)
            for value in (0, "0"):
                with suppress(Exception):  # a feature of the user's own need not take made-up values
                    predictor.predict(dict.fromkeys(features.columns, value) | vectors)
                    if features.sides:
                        predictor.recommend(similar_to=[value])
            self._totals.clear()

    def _count_pull(self, batch: TableIds, pulled: Pulled) -> None:
        if getattr(self._thread, "is_following", False):
            return
        if self._shared_pulls is None:
            self._count(batch, pulled.found)
        else:
            self._shared_pulls.append(pulled)

    def _count(self, batch: TableIds, found: np.ndarray) -> None:
        """Add to the totals. They are cumulative over the tables, which avoids a loop over them."""
        unknown = np.flatnonzero(~found).searchsorted(batch.offsets)
        self._totals[batch.tables] = self._totals.get(batch.tables, 0) + np.array([batch.offsets, unknown])


def _distinct_by_request(fused: FusedTables, ids: Any, starts: np.ndarray) -> tuple[TableIds, np.ndarray]:
    """An entry for each id of each request, and that id's place in the model's pull."""
    packed, requests = fused.pack(ids, weighted=False), len(starts) - 1
    offsets = packed.feature_ids[fused.table_features]
    distinct, _, inverse = find_distinct(TableIds(fused.keys, offsets, packed.ids))
    places = np.repeat(distinct.offsets[:-1], np.diff(offsets)) + inverse
    bags = packed.feature_bags[:-1, None] + np.outer(np.diff(packed.feature_bags) // starts[-1], starts)
    lengths = np.diff(packed.bag_offsets[bags] if len(packed.bag_offsets) else bags)  # [features, requests]
    owners = np.repeat(np.tile(np.arange(requests), len(lengths)), lengths.ravel())
    pairs, _, _ = find_distinct(TableIds(fused.keys, offsets, places * requests + owners))
    return pairs, pairs.ids // requests


class _Watched:
    def __init__(self, store: Store, watch: Callable[[TableIds, Pulled], None]) -> None:
        self._store, self._watch = store, watch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def pull(self, batches: Sequence[TableIds], training: bool) -> Sequence[Pulled]:
        pulls = self._store.pull(batches, training)
        for batch, pulled in zip(batches, pulls, strict=True):
            self._watch(batch, pulled)
        return pulls
