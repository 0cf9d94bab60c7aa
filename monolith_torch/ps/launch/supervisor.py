"""The process that starts one launcher's servers and workers, and starts them again when they die.

It imports and compiles everything once and then only forks, so a restart is quick. Under torchrun there is
one for each rank, and they tell each other when to restart, stop and end.
"""

import dataclasses
import importlib
import logging
import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from monolith_torch.kernels.layout import NO_CLOCK
from monolith_torch.kernels.updates import SGD
from monolith_torch.ps.launch import torchrun
from monolith_torch.ps.launch.child import Child
from monolith_torch.ps.launch.launcher import ProcessResult, exit_now
from monolith_torch.ps.launch.plan import LaunchPlan
from monolith_torch.ps.launch.roles import SUPERVISORS
from monolith_torch.ps.transport.interface import PeerLostError
from monolith_torch.ps.transport.rendezvous import StoreLog
from monolith_torch.signals import on_stop_signal
from monolith_torch.table.config import TableConfig
from monolith_torch.table.local_store import LocalStore
from monolith_torch.table.store import Push, TableIds, Update

logger = logging.getLogger("monolith_torch.ps")

_TICK_SECONDS = 0.2
_SECONDS_TO_END = 30  # for a worker or a rank, once the others have finished


class Supervisor:
    def __init__(self, plan: LaunchPlan, lifeline: int) -> None:
        self._plan, self._lifeline = plan, lifeline
        self._job_store = plan.job_store()
        self._log = StoreLog(self._job_store, SUPERVISORS)
        self._children: dict[int, Child] = {}
        self._restarts: list[float] = []
        self._is_asked_to_stop = self._is_stopping = False
        self._ranks_done = 0

    def run(self) -> Any:
        on_stop_signal(lambda: setattr(self, "_is_asked_to_stop", True))
        try:
            # If torchrun has started everything again, there are old entries. Only their count matters.
            self._start_all(self._latest_attempt(self._log.read_new().values()))
            self._watch()
            self._log.append("done")
            results = [child.result for child in self._workers if child.has_finished]
        except BaseException as error:
            self._log.append(f"failed {str(error) or 'it was interrupted'}")
            raise
        finally:
            self._kill_all()
        if self._plan.agent:
            self._end_rank()
        return dict(result.value for result in results if result).get(0)

    def _end_rank(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_END
        # The store may go with rank 0, and the others have yet to read of the end there.
        while 0 in self._plan.roles and self._ranks_done < self._plan.size and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS / 4)
            self._read_log()
        if self._is_stopping and not self._is_asked_to_stop:
            # After a status of 0, torchrun would end the job as done, and not wait for another host.
            raise PeerLostError("another rank was told to stop, so the run has ended with a snapshot")

    def _read_log(self) -> list[str]:
        entries = list(self._log.read_new().values())
        self._ranks_done += entries.count("done")
        return entries

    @property
    def _workers(self) -> list[Child]:
        return [child for child in self._children.values() if child.role == "worker"]

    def _watch(self) -> None:
        while True:
            living = [child.process.sentinel for child in self._children.values() if not child.has_ended]
            wait([self._lifeline, *living], _TICK_SECONDS)
            if wait([self._lifeline], 0):
                raise PeerLostError("its launcher has gone")
            has_finished = self._workers and all(child.has_finished for child in self._workers)
            entries = self._read_log()
            self._pass_on_stop(is_logged="stop" in entries)
            if has_finished or "done" in entries:
                for child in self._workers:
                    child.process.join(_SECONDS_TO_END)
                return
            for entry in entries:
                if entry.startswith("failed "):
                    raise PeerLostError(f"another rank has failed: {entry.removeprefix('failed ')}")
            for child in self._children.values():
                child.kill_if_stopped()
            if (attempt := self._latest_attempt(entries)) > self._plan.attempt:
                self._start_all(attempt)
            elif self._dead():
                self._recover()

    def _latest_attempt(self, entries: Iterable[str]) -> int:
        return max((int(entry.split()[1]) for entry in entries if entry.startswith("attempt ")), default=0)

    def _pass_on_stop(self, is_logged: bool) -> None:
        if (self._is_asked_to_stop or is_logged) and not self._is_stopping:
            self._is_stopping = True
            self._log.append("stop")
            for child in self._workers:
                child.process.terminate()

    def _dead(self) -> list[Child]:
        return [child for child in self._children.values() if child.has_ended and not child.has_finished]

    def _recover(self) -> None:
        if all(child.result for child in self._dead()):
            time.sleep(_TICK_SECONDS)  # an error may be only the first sign of another's death
        dead = sorted(self._dead(), key=lambda child: child.result.time if child.result else 0)
        first, config = dead[0], self._plan.config
        if first.result and first.result.error and not isinstance(first.result.error, PeerLostError):
            raise first.result.error  # the program's own, which a restart would only repeat
        cause = first.cause_of_death()
        self._restarts = [*(t for t in self._restarts if t > time.monotonic() - 3600), time.monotonic()]
        if len(self._restarts) > config.max_restarts:
            raise PeerLostError(f"{cause}, after cluster.max_restarts={config.max_restarts} within an hour")
        if config.recovery == "shard" and all(child.role == "server" and not child.result for child in dead):
            for child in dead:
                logger.warning("Replacing a server: %s.", child.cause_of_death())
                self._start(child.rank, child.folder)
        elif self._plan.work is None or self._is_stopping:
            raise PeerLostError(cause)
        else:
            logger.warning("Returning to the last snapshot: %s.", cause)
            self._log.append(f"attempt {self._plan.attempt + 1}")
            self._start_all(self._plan.attempt + 1)

    def _start_all(self, attempt: int) -> None:
        self._kill_all()
        self._plan = dataclasses.replace(self._plan, attempt=attempt)
        for rank in self._plan.roles:
            self._start(rank, Path(tempfile.mkdtemp(dir=self._plan.folder)))

    def _start(self, rank: int, folder: Path) -> None:
        self._children[rank] = child = Child(self._plan, rank, folder, self._lifeline)
        self._job_store.set(f"pid/{rank}", str(child.process.pid))
        logger.info("Started %s (pid %d).", child.name, child.process.pid)

    def _kill_all(self) -> None:
        for child in self._children.values():
            child.process.kill()
        for child in self._children.values():
            child.process.join()


def _warm_up(plan: LaunchPlan) -> None:
    if "worker" in plan.roles.values():
        for module in plan.preload:
            importlib.import_module(module)
    store = LocalStore({"table": TableConfig("table", dim=1)})
    batch = TableIds.of("table", np.zeros(1, np.int64))
    (pulled,) = store.pull([batch], training=True)
    update = Update(0, pulled.rows, SGD, {"lr": 0.0})
    store.push([Push(batch, np.ones(1, np.int32), ~pulled.found, None, NO_CLOCK, [update])])


def _supervise(folder: Path, lifeline: int) -> Any:
    plan, level = pickle.loads((folder / "plan").read_bytes())
    logging.basicConfig(format="%(message)s")
    logging.getLogger("monolith_torch").setLevel(level)
    _warm_up(plan)
    try:
        return Supervisor(plan, lifeline).run()
    except dist.DistError as error:
        if plan.agent:
            raise torchrun.store_lost(error) from None
        raise PeerLostError(f"the cluster's rendezvous store does not answer: {error}") from None


def main(folder: Path, lifeline: int) -> None:
    result = ProcessResult.of(lambda: _supervise(folder, lifeline))
    if wait([lifeline], 0):
        shutil.rmtree(folder)
    else:
        result.write(folder / "result")
    exit_now(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
