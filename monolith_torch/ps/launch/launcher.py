"""The launcher's side of a supervisor: starting it, asking it to stop, and learning how it ended."""

import logging
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from monolith_torch.io import StoragePath
from monolith_torch.ps.launch.plan import LaunchPlan
from monolith_torch.ps.transport.interface import PeerLostError
from monolith_torch.signals import signals_held

logger = logging.getLogger(__name__)

_DEFAULT_ENVIRONMENT = {
    # Gloo and TensorPipe warn of every closed connection, also at a normal end.
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    # Otherwise glibc returns each message's memory to the system, and faults it in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    "MALLOC_ARENA_MAX": "4",  # each arena may keep that much
    # Otherwise a worker's threads spin while they wait for rows, on the cores that a server needs.
    "GOMP_SPINCOUNT": "3000",
}


@dataclass
class ProcessResult:
    """What a process returned or raised, left in the plan's folder for the process that started it."""

    value: Any = None
    error: BaseException | None = None
    time: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, function: Callable[[], Any]) -> "ProcessResult":
        try:
            return cls(function())
        except BaseException as error:
            trace = "".join(traceback.format_exception(error))
            try:
                copy = pickle.loads(pickle.dumps(error))
            except Exception:
                return cls(error=RuntimeError(trace))
            copy.__notes__ = [f"\nIn process {os.getpid()}:\n{trace}"]
            return cls(error=copy)

    @staticmethod
    def read(path: Path) -> "ProcessResult | None":
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def write(self, path: Path) -> None:
        StoragePath(path).write_bytes(pickle.dumps(self))


class Launch:
    """A supervisor at work on `plan`. It and all its processes end when this does, however that happens."""

    def __init__(self, plan: LaunchPlan) -> None:
        self._folder, self._is_under_torchrun = plan.folder, plan.agent is not None
        level = logging.getLogger("monolith_torch").getEffectiveLevel()
        (plan.folder / "plan").write_bytes(pickle.dumps((plan, level)))
        theirs, self._lifeline = os.pipe()
        environment = {**_DEFAULT_ENVIRONMENT, **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        with signals_held():
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "monolith_torch.ps.launch.supervisor", plan.folder, str(theirs)],
                pass_fds=[theirs],
                env=environment,
            )
        os.close(theirs)

    def result(self, stop: threading.Event) -> Any:
        """Wait for the end. Returns what the first worker returned, if it is one of this launcher's."""
        while self.process.poll() is None and not stop.is_set():
            time.sleep(0.1)
        if self.process.poll() is None:
            logger.warning(
                "Stopping after a snapshot. By default, torchrun kills this rank if that takes over 30 s."
                if self._is_under_torchrun
                else "Stopping after a snapshot. Ctrl-C now stops at once, without one."
            )
            self.process.terminate()
        self.process.wait()
        if (result := ProcessResult.read(self._folder / "result")) is None:
            raise PeerLostError(f"the cluster's supervisor {ending(self.process.returncode)}")
        if result.error is not None:
            raise result.error
        return result.value

    def close(self) -> None:
        with suppress(BrokenPipeError):
            os.write(self._lifeline, b".")  # closing is not enough if this process has forked since
        os.close(self._lifeline)
        self.process.wait()


def exit_now(status: int) -> NoReturn:
    """Exits without cleanup: threads may be waiting for dead peers, and unloading torch takes a second."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def ending(exit_code: int) -> str:
    return f"was killed by signal {-exit_code}" if exit_code < 0 else f"ended with status {exit_code}"
