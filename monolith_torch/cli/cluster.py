"""Running a training program in this process, or once in each worker of a cluster."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from monolith_torch.errors import InputError
from monolith_torch.ps.config import ClusterConfig, Worker

__all__ = ["ClusterConfig", "Worker", "run_workers"]

logger = logging.getLogger(__name__)


def run_workers(work: Callable[[Worker], Any], config: ClusterConfig) -> Any:
    """Call `work` in every worker. Returns what the first of them returned, and raises what any raised."""
    if config.launcher != "none":
        raise InputError(f"cluster={config.launcher} is not available")
    worker = Worker()
    with _stopping_on_signals(worker.stop.set):
        return work(worker)


@contextmanager
def _stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    def on_signal(*_: Any) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        logger.warning("Stopping after a snapshot. Ctrl-C now stops at once, without one.")
        stop()

    earlier = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
