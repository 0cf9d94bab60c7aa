"""What a model server tells Prometheus."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from monolith_torch.errors import InputError
from monolith_torch.serving.feature_log import FeatureLog
from monolith_torch.serving.replica import Replica
from monolith_torch.serving.version import Version
from monolith_torch.table.store import Pulled, Store, TableIds
from monolith_torch.training.saved_model import ModelOrFactory

_BUCKETS = (0.0005, 0.001, 0.002, 0.003, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)


class CountingReplica(Replica):
    """It counts the distinct ids of each lookup, and those among them that have no row."""

    def __init__(self, source: str, model: ModelOrFactory | None, trust: bool) -> None:
        super().__init__(source, model, trust)
        self._totals: dict[tuple[str, ...], np.ndarray] = {}

    def replace(self, version: Version, store: Store) -> None:
        is_first = self.version is None
        super().replace(version, cast(Store, _Watched(store, self._count)))
        if is_first:
            self._warm_up()

    def ids_by_table(self) -> tuple[Counter[str], Counter[str]]:
        """How many were looked up, and how many were unknown."""
        looked_up, unknown = Counter[str](), Counter[str]()
        for tables, totals in list(self._totals.items()):
            for counter, counts in zip((looked_up, unknown), np.diff(totals).tolist(), strict=True):
                counter.update(dict(zip(tables, counts, strict=True)))
        return looked_up, unknown

    def _warm_up(self) -> None:
        """Kernels load on first use, which takes too long for a request."""
        with self.turn(), suppress(InputError, ConnectionError):
            predictor = self.held[1]
            for value in (0, "0"):
                predictor.predict(dict.fromkeys(predictor.features.columns, value))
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


class Metrics:
    def __init__(
        self, replica: CountingReplica, sync_failures: Callable[[], int], log: FeatureLog | None
    ) -> None:
        self._replica, self._sync_failures, self._log = replica, sync_failures, log
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)
        self._latency = prometheus.Histogram(
            "monolith_request_seconds",
            "The time to answer a prediction request.",
            ["status"],
            registry=self._registry,
            buckets=_BUCKETS,
        )

    def observe(self, status: int, seconds: float) -> None:
        self._latency.labels(status).observe(seconds)

    def to_text(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        if version := self._replica.version:
            yield GaugeMetricFamily("monolith_model_version", "The version being served.", version.number)
            yield GaugeMetricFamily("monolith_model_step", "Its training step.", version.step)
            age = max(time.time() - version.time, 0)
            yield GaugeMetricFamily("monolith_staleness_seconds", "Since the trainer published it.", age)
        yield CounterMetricFamily("monolith_sync_failures", "Failures to catch up.", self._sync_failures())
        looked_up, unknown = self._replica.ids_by_table()
        yield _by_table("monolith_ids", "Ids looked up, each counted once for a request.", looked_up)
        yield _by_table("monolith_unknown_ids", "Those of them that have no row.", unknown)
        share = unknown.total() / max(looked_up.total(), 1)
        yield GaugeMetricFamily("monolith_unknown_id_share", "Their share, since the start.", share)
        if log := self._log:
            yield CounterMetricFamily("monolith_logged_records", "Sent to the feature log.", log.written)
            yield CounterMetricFamily("monolith_dropped_records", "Lost on the way there.", log.dropped)


def _by_table(name: str, meaning: str, counts: Counter[str]) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=["table"])
    for table, count in counts.items():
        family.add_metric([table], count)
    return family
