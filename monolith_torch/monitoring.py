"""Prometheus metrics for long-running jobs. docs/operating.md lists them."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from monolith_torch.errors import InputError
from monolith_torch.extras import needs_extra

logger = logging.getLogger(__name__)


class JobMetric(NamedTuple):
    """A gauge, or a counter if its name ends in `_total`. With a `label`, `value` is a mapping."""

    name: str
    meaning: str
    value: float | Mapping[str, float]
    label: str | None = None


def counters(counts: Any) -> Iterator[JobMetric]:
    """Yield a counter for each field of the dataclass `counts`."""
    for name, count in vars(counts).items():
        yield JobMetric(f"{name}_total", f"The count `{name}`, since this process began.", count)


def check_port(port: int | None) -> None:
    if port is not None and not (type(port) is int and 0 <= port < 2**16):
        raise InputError(f"metrics_port={port} must be a port up to 65535")


@contextmanager
def exporting(
    job: str, metrics: Callable[[], Iterable[JobMetric]], host: str, port: int | None
) -> Iterator[None]:
    """Serve the metrics at `port` within the block, unless it is None. NaN values are left out."""
    check_port(port)
    if port is None:
        yield
        return
    with needs_extra("kafka"):
        import prometheus_client as prometheus
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    def collect() -> Iterator[Any]:
        for name, meaning, value, label in metrics():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"monolith_{job}_{name}", meaning, labels=[label] if label else [])
            for key, number in value.items() if isinstance(value, Mapping) else [("", value)]:
                if not math.isnan(number):
                    family.add_metric([key] if label else [], number)
            yield family

    registry = prometheus.CollectorRegistry()
    registry.register(type("Collector", (), {"collect": staticmethod(collect)})())
    prometheus.ProcessCollector(registry=registry)
    try:
        server, _ = prometheus.start_http_server(port, host, registry)
    except OSError as error:
        raise InputError(f"metrics_host={host} metrics_port={port} cannot be listened on: {error}") from None
    logger.info("Metrics are at http://%s:%d/metrics", host, server.server_port)
    with server:
        try:
            yield
        finally:
            server.shutdown()
