"""Kill a cluster's processes at seeded moments, and compare the result with an undisturbed run.

python -m tests.fault_drill [--kills 20] [--seed 0] [cluster.transport=rpc ...]

The first worker reports each step and each stage of a snapshot, and waits for the drill's answer. So a kill
lands where it was meant to, however loaded the machine is.
"""

import argparse
import functools
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, Self

import psutil

TRAIN = (sys.executable, "-m", "monolith_torch", "train")
# Synthetic data, with admission, expiry and a cap all at work.
SETTINGS = (
    *("data=synthetic", "data.rows=40000", "batch_size=256", "snapshot_every=6", "progress=false"),
    *("table.min_count=2", "table.sketch_bytes=65536", "table.expire_after=3d", "table.max_rows=1500"),
    "cluster.servers=2",
)
MOMENTS = ("step", "stage", "upload", "commit")

_SOCKET = "MONOLITH_DRILL_SOCKET"
_DEADLINE_SECONDS = 300


@dataclass
class Fault:
    """A signal to `victim`, just after the `count`th `moment` since the run began or last recovered."""

    victim: str
    moment: str = "step"
    count: int = 1
    delay: float = 0.0
    signal: int = signal.SIGKILL
    seconds_to_next_step: float | None = None


def seeded_faults(seed: int, count: int, victims: Sequence[str]) -> list[Fault]:
    """The first comes before any snapshot."""
    chance = random.Random(seed)
    moments = ["step", *(MOMENTS[(seed + number) % len(MOMENTS)] for number in range(1, count))]
    return [
        Fault(
            chance.choice(victims),
            moment,
            chance.randint(1, 2 if moment != "step" else 12 if number else 4),
            chance.uniform(0, 0.002),
        )
        for number, moment in enumerate(moments)
    ]


@dataclass
class Drill:
    """A training run of one command or, under torchrun, several. It keeps its files in `folder`."""

    folder: Path
    processes: list[subprocess.Popen[bytes]] = field(default_factory=list)

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._scratch = tempfile.TemporaryDirectory()  # a socket's path must be short
        self._listener = socket.create_server(f"{self._scratch.name}/drill", family=socket.AF_UNIX)
        self._listener.settimeout(0.05)
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            if process.poll() is None:
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                process.wait()
        self._listener.close()
        self._scratch.cleanup()

    @property
    def run_dir(self) -> Path:
        return self.folder / "run"

    @property
    def temporary(self) -> Path:
        """The run's TMPDIR."""
        return Path(self._scratch.name)

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    @property
    def pids(self) -> dict[str, int]:
        """The latest process of each name, such as "server 1"."""
        return {name: int(pid) for name, pid in re.findall(r"Started (.+?) \(pid (\d+)\)", self.log)}

    def start(self, *settings: str, command: Sequence[str] = TRAIN) -> subprocess.Popen[bytes]:
        """Start a command in a process group of its own, so that it can be sent a terminal's Ctrl-C."""
        model = "model._target_=tests.fault_drill.reporting_deepfm"
        environment = {_SOCKET: self._listener.getsockname(), "TMPDIR": self._scratch.name}
        with (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(
                [*command, model, f"run_dir={self.run_dir}", *settings],
                cwd=Path(__file__).parents[1],
                env=os.environ | environment,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self.processes.append(process)
        return process

    def reach(self, moment: str, count: int = 1) -> None:
        """Let the run pass so many such moments. It gets no further than the next one."""
        for name, _ in self._moments():
            if (count := count - (name == moment)) == 0:
                return
        raise RuntimeError(f"the run ended before the {moment} that was awaited:\n{self.log}")

    def inflict(self, fault: Fault) -> None:
        """Returns once the victim has been replaced, and a step has been made."""
        self.reach(fault.moment, fault.count)
        pid = self.pids[fault.victim]
        time.sleep(fault.delay)
        os.kill(pid, fault.signal)
        killed = time.monotonic()
        for name, began in self._moments():
            if name == "step" and began > killed and self.pids[fault.victim] != pid:
                fault.seconds_to_next_step = time.monotonic() - killed
                return
        raise RuntimeError(f"the run ended with no step after {fault}:\n{self.log}")

    def finish(self) -> list[int]:
        """Let the run go on to its end. Returns the exit status of each command."""
        for _ in self._moments():
            pass
        return [process.returncode for process in self.processes]

    def _moments(self) -> Iterator[tuple[str, float]]:
        deadline = time.monotonic() + _DEADLINE_SECONDS
        while None in [process.poll() for process in self.processes]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the run hangs:\n{self.log}")
            report = []
            with suppress(TimeoutError), self._listener.accept()[0] as connection:
                connection.settimeout(1)
                report = connection.recv(100).split()
            if report:
                yield report[0].decode(), float(report[1])


def reporting_deepfm(features: Any, **arguments: Any) -> Any:
    """The model of a drill. It is built in the worker, which is the chance to make that report."""
    import torch.distributed as dist

    from monolith_torch.checkpoint import snapshotting, writer
    from monolith_torch.models import DeepFM
    from monolith_torch.ps.client import ShardedStore

    snapshotting.Snapshotter.is_busy = False  # so that a slow disk makes snapshots no fewer
    if not dist.is_initialized() or dist.get_rank() == 0:
        for owner, name, moment in (
            (ShardedStore, "push", "step"),
            (ShardedStore, "stage", "stage"),
            (ShardedStore, "upload", "upload"),
            (writer, "write_manifest", "commit"),
        ):
            setattr(owner, name, _reporting(getattr(owner, name), moment))
    return DeepFM(features, **arguments)


def _reporting(function: Callable[..., Any], moment: str) -> Callable[..., Any]:
    """A step is reported when it is done, and a stage of a snapshot as it begins."""

    def report(began: float) -> None:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(os.environ[_SOCKET])
            connection.sendall(f"{moment} {began}".encode())
            connection.recv(1)

    @functools.wraps(function)
    def reporting(*arguments: Any) -> Any:
        began = time.monotonic()
        if moment != "step":
            report(began)
        result = function(*arguments)
        if moment == "step":
            report(began)
        return result

    return reporting


def saved_state(run_dir: Path | str) -> dict[str, Any]:
    """The dense weights and, by table and id, each row's weights, optimizer state and history."""
    import monolith_torch as mt
    from monolith_torch.checkpoint.snapshots import require_snapshot
    from monolith_torch.nn.model_tables import store_of
    from monolith_torch.table.change import Change

    snapshot, store = require_snapshot(run_dir), store_of(mt.load(run_dir, model=mt.models.DeepFM).model)
    rows = {
        (change.table, id_): [getattr(change, part)[row].tolist() for part in ("weights", "state", "history")]
        for table in store.configs
        for change in store.export(table)
        if isinstance(change, Change)
        for row, id_ in enumerate(change.ids.tolist())
    }
    return {"examples": snapshot.summary["examples"], "dense": snapshot.read("dense"), "rows": rows}


def run_with(faults: Sequence[Fault], folder: Path, *settings: str) -> str:
    """Train `cluster=local` through these faults, into `folder/run`. Returns the log."""
    with Drill(folder) as drill:
        drill.start("cluster=local", *SETTINGS, *settings)
        for fault in faults:
            drill.inflict(fault)
        if drill.finish() != [0]:
            raise RuntimeError(f"the run failed:\n{drill.log}")
        return drill.log


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stop", action="store_true", help="send SIGSTOP in place of SIGKILL")
    parser.add_argument("settings", nargs="*", help="further keys of `train`")
    options = parser.parse_args()
    victims = [
        "server 0",
        "server 1",
        *([] if "cluster.recovery=shard" in options.settings else ["worker 0"]),
    ]
    seconds = []
    with tempfile.TemporaryDirectory() as scratch:
        run_with([], calm := Path(scratch, "calm"), *options.settings)
        for first in range(0, options.kills, 5):
            faults = seeded_faults(options.seed + first, min(5, options.kills - first), victims)
            for fault in faults if options.stop else ():
                fault.signal = signal.SIGSTOP
            run_with(faults, folder := Path(scratch, str(first)), *options.settings)
            for fault in faults:
                seconds.append(fault.seconds_to_next_step or 0)
                print(f"{fault.victim} at {fault.moment} {fault.count}: next step after {seconds[-1]:.2f} s")
            is_same = saved_state(folder / "run") == saved_state(calm / "run")
            print(f"finished, {'equal to' if is_same else 'different from'} the undisturbed run\n")
    print(f"{len(seconds)} faults: median {median(seconds):.2f} s, most {max(seconds):.2f} s")


if __name__ == "__main__":
    main()
