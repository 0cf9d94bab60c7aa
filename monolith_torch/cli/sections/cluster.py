"""Running a training program in this process, or once in each worker of a cluster."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from monolith_torch.ps.config import ClusterConfig, Worker
from monolith_torch.signals import stop_on_signals

__all__ = ["ClusterConfig", "Worker", "run_workers"]

_PRELOADED = (
    "monolith_torch.data",
    "monolith_torch.training.schedules",
    "monolith_torch.training.trainer",
    "tensorboardX",
)


def run_workers(work: Callable[[Worker], Any], config: ClusterConfig) -> Any:
    """Call `work` in every worker. Returns what the first of them returned, and raises what any raised.

    Under torchrun, only the rank that has the first worker gets its value.
    """
    with stop_on_signals() as stop:
        if config.launcher == "none":
            return work(Worker(stop=stop))

        from monolith_torch.ps.launch.launcher import Launch
        from monolith_torch.ps.launch.plan import LaunchPlan

        with (
            tempfile.TemporaryDirectory(prefix="monolith-torch-") as folder,
            closing(Launch(LaunchPlan.make(config, Path(folder), work, _PRELOADED))) as launch,
        ):
            return launch.result(stop)
