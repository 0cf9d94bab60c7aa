"""A server or a worker as its supervisor sees it: a forked process."""

import functools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil

from monolith_torch.ps.launch.launcher import ProcessResult, ending, exit_now
from monolith_torch.ps.launch.plan import LaunchPlan
from monolith_torch.ps.launch.roles import run_server, run_worker
from monolith_torch.signals import on_stop_signal, set_stop, signals_held

_MOST_SECONDS_STOPPED = 2.0


class Child:
    """`folder` receives its result and, from a server, the state that a replacement recovers from."""

    def __init__(self, plan: LaunchPlan, rank: int, folder: Path, lifeline: int) -> None:
        self.rank, self.role, self.folder = rank, plan.roles[rank], folder
        number = rank - plan.config.workers if self.role == "server" else rank
        self.name = f"the {self.role} of rank {rank}" if plan.agent else f"{self.role} {number}"
        self._stopped_since: float | None = None
        self._was_stopped = False
        self.process = multiprocessing.get_context("fork").Process(target=self._live, args=(plan, lifeline))
        with signals_held():
            self.process.start()

    @property
    def has_ended(self) -> bool:
        return self.process.exitcode is not None

    @functools.cached_property
    def result(self) -> ProcessResult | None:
        """To be read once it has ended. It is None if the process died without writing one."""
        return ProcessResult.read(self.folder / "result")

    @property
    def has_finished(self) -> bool:
        return self.has_ended and self.result is not None and self.result.error is None

    def cause_of_death(self) -> str:
        if self.result is not None:
            return f"{self.name} failed: {self.result.error}"
        cause = (
            "was stopped, and has been killed" if self._was_stopped else ending(self.process.exitcode or 0)
        )
        return f"{self.name} (pid {self.process.pid}) {cause}"

    def kill_if_stopped(self) -> None:
        """A stopped process keeps its connections open, so nobody else would notice."""
        if self.has_ended or psutil.Process(self.process.pid).status() != psutil.STATUS_STOPPED:
            self._stopped_since = None
        elif self._stopped_since is None:
            self._stopped_since = time.monotonic()
        elif time.monotonic() - self._stopped_since > _MOST_SECONDS_STOPPED:
            self._was_stopped = True
            self.process.kill()

    def _live(self, plan: LaunchPlan, lifeline: int) -> None:
        supervisor, stop = os.getppid(), threading.Event()
        life: Callable[[], Any]
        if self.role == "worker":
            on_stop_signal(lambda: set_stop(stop))
            life = functools.partial(run_worker, plan, self.rank, stop)
        else:
            # A server must outlast the snapshot, so it only passes the request on.
            on_stop_signal(lambda: os.kill(supervisor, signal.SIGTERM))
            life = functools.partial(run_server, plan, self.rank, self.folder)
        threading.Thread(target=lambda: (wait([lifeline]), os._exit(1)), daemon=True).start()
        result = ProcessResult.of(life)
        result.write(self.folder / "result")
        exit_now(0 if result.error is None else 1)
