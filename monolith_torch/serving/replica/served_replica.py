"""The replica behind a model server: warmed up before it is called ready, and watched for unknown ids."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np

from monolith_torch.checkpoint.saved_model import ModelOrFactory
from monolith_torch.serving.replica.replica import Replica
from monolith_torch.serving.replica.version import Version
from monolith_torch.table.store import Pulled, Store, TableIds


class ServedReplica(Replica):
    """It counts the distinct ids of each lookup, and those among them that have no row."""

    def __init__(self, source: str, model: ModelOrFactory | None, trust: bool) -> None:
        super().__init__(source, model, trust)
        self._totals: dict[tuple[str, ...], np.ndarray] = {}
        self.is_ready = False

    def replace(self, version: Version, store: Store) -> None:
        super().replace(version, cast(Store, _Watched(store, self._count)))
        if not self.is_ready:
            self._warm_up()
            self.is_ready = True

    def ids_by_table(self) -> tuple[Counter[str], Counter[str]]:
        """How many were looked up, and how many were unknown."""
        looked_up, unknown = Counter[str](), Counter[str]()
        for tables, totals in list(self._totals.items()):
            for counter, counts in zip((looked_up, unknown), np.diff(totals).tolist(), strict=True):
                counter.update(dict(zip(tables, counts, strict=True)))
        return looked_up, unknown

    def _warm_up(self) -> None:
        """Kernels load on first use, which takes too long for a request."""
        with self.turn():
            predictor = self.held[1]
            features = predictor.features
            vectors = dict.fromkeys(features.delimiters.keys() - features.id_columns)
            for value in (0, "0"):
                with suppress(Exception):  # a feature of the user's own need not take made-up values
                    predictor.predict(dict.fromkeys(features.columns, value) | vectors)
            self._totals.clear()

    def _count(self, batch: TableIds, pulled: Pulled) -> None:
        """The totals are of the ids before each table's start, which takes no loop over tables."""
        unknown = np.flatnonzero(~pulled.found).searchsorted(batch.offsets)
        self._totals[batch.tables] = self._totals.get(batch.tables, 0) + np.array([batch.offsets, unknown])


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
