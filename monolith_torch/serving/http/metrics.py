"""The model server's Prometheus metrics."""

import time
from collections import Counter
from collections.abc import Callable, Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric

from monolith_torch.serving.http.feature_log import FeatureLog
from monolith_torch.serving.replica.served_replica import ServedReplica

_BUCKETS = (0.0005, 0.001, 0.002, 0.003, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)


class ServerMetrics:
    def __init__(
        self,
        name: str,
        replica: ServedReplica,
        sync_failures: Callable[[], int],
        log: FeatureLog | None,
        dropped: Counter[str],
    ) -> None:
        self._replica, self._sync_failures, self._log = replica, sync_failures, log
        self._name, self._dropped = name, dropped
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
        yield InfoMetricFamily(
            "monolith_model", "The model's name in the routes.", {"model_name": self._name}
        )
        if version := self._replica.version:
            yield GaugeMetricFamily("monolith_model_version", "The version being served.", version.number)
            yield GaugeMetricFamily(
                "monolith_model_step", "The training step of the version being served.", version.step
            )
            yield GaugeMetricFamily(
                "monolith_model_held",
                "Whether the run is held at the version being served.",
                bool(version.hold),
            )
            age = max(time.time() - version.time, 0)
            yield GaugeMetricFamily(
                "monolith_staleness_seconds",
                "The time since the trainer published the version being served.",
                age,
            )
        yield CounterMetricFamily(
            "monolith_sync_failures", "Failed attempts to load a newer version.", self._sync_failures()
        )
        yield _by("reason", "monolith_dropped_connections", "Slow or idle clients cut off.", self._dropped)
        looked_up, unknown = self._replica.ids_by_table()
        yield _by("table", "monolith_ids", "Ids looked up, each counted once for a request.", looked_up)
        yield _by("table", "monolith_unknown_ids", "Ids looked up that have no embedding.", unknown)
        share = unknown.total() / max(looked_up.total(), 1)
        yield GaugeMetricFamily(
            "monolith_unknown_id_share", "The fraction of ids with no embedding, since the start.", share
        )
        if log := self._log:
            yield CounterMetricFamily(
                "monolith_logged_records", "Records sent to the feature log.", log.written
            )
            yield CounterMetricFamily(
                "monolith_dropped_records", "Records that could not be sent to the feature log.", log.dropped
            )


def _by(label: str, name: str, meaning: str, counts: Counter[str]) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
