"""Running a training program in this process, or once in each worker of a cluster."""

import logging
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from monolith_torch.ps.config import ClusterConfig, Worker

__all__ = ["ClusterConfig", "Worker", "run_workers"]

logger = logging.getLogger(__name__)


_PRELOADED = ("monolith_torch.models", "monolith_torch.optim", "torch._dynamo")


def run_workers(work: Callable[[Worker], Any], config: ClusterConfig) -> Any:
    """Call `work` in every worker. Returns what the first of them returned, and raises what any raised.

    Under torchrun, only the rank that has the first worker gets its value.
    """
    if config.launcher == "none":
        worker = Worker()
        with _stopping_on_signals(worker.stop.set):
            return work(worker)

    from monolith_torch.ps.launch import Launch
    from monolith_torch.ps.plan import Plan

    with (
        tempfile.TemporaryDirectory(prefix="monolith-torch-") as folder,
        closing(Launch(Plan.make(config, Path(folder), work, _PRELOADED))) as launch,
        _stopping_on_signals(launch.stop),
    ):
        return launch.result()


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
