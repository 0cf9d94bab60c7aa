"""Starting, watching and ending every part of the loop but the users."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil

from monolith_torch.live.client import Client
from monolith_torch.live.jobs import Job
from monolith_torch.live.noida import Noida
from monolith_torch.live.service import HOST, free_port
from monolith_torch.live.topics import temporary_topics

ROLES = ("joiner", "trainer", "worker", "parameter server", "model server")

_TOPICS = ("features", "actions", "examples")
# It must outlast a restart, and it bounds the broker, which drops only whole segments.
_RETENTION = {"retention.ms": "180000", "segment.ms": "10000"}
_IN_THE_TRAINERS_LOG = {"worker": "worker 0", "parameter server": "server 0"}
_SECONDS_TO_START = 300


class LiveLoop:
    """The trainer is the `train` command, which has a worker and a parameter server under it."""

    def __init__(
        self, folder: Path, stack: ExitStack, training: Sequence[str], broker: str | None, is_early: bool
    ) -> None:
        self._folder, self.run_dir, self.port = folder, folder / "run", free_port()
        self._own_broker: Noida | None = None
        if not broker:
            self._own_broker = stack.enter_context(Noida(folder / "kafka"))
            broker = self._own_broker.address
        topics = temporary_topics(broker, *_TOPICS, configs=_RETENTION)
        features, self.action_log, examples = stack.enter_context(topics)
        commands = {
            "joiner": [
                *("join", f"feature_log={features}", f"action_log={self.action_log}", f"output={examples}"),
                *(("emit=early",) if is_early else ("window=1s",)),
                "kafka.group_instance_id=live",
            ],
            "trainer": [
                *("train", f"run_dir={self.run_dir}", "resume=true", "cluster=local", "progress=false"),
                *("schedule=online", f"schedule.stream={examples}", "sync_every=1s", *training),
            ],
            "model server": [
                "serve",
                f"run_dir={self.run_dir}",
                f"port={self.port}",
                f"feature_log={features}",
            ],
        }
        self.jobs: dict[str, Job] = {}
        for name, arguments in commands.items():
            self.jobs[name] = Job(name, folder, *arguments)
            stack.callback(self.jobs[name].stop)
        self._trainer_log = self.jobs["trainer"].log

    @classmethod
    @contextmanager
    def running(
        cls, folder: Path, training: Sequence[str], *, broker: str | None = None, is_early: bool = False
    ) -> Iterator["LiveLoop"]:
        """The block begins once history is learned and served.

        `training` has the keys that name the data and the model. Without a `broker`, noida-db is started.
        """
        with ExitStack() as stack:
            loop = cls(folder, stack, training, broker, is_early)
            loop.wait_until((loop.run_dir / "metrics.json").exists, "the pass over history")
            with closing(loop.connect()) as client:
                loop.wait_until(client.is_ready, "the model server")
            yield loop

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    @property
    def alarms(self) -> int:
        """How often the guard has held the server."""
        return self._trainer_log.read_text().count("The guard holds")

    def connect(self) -> Client:
        return Client(HOST, self.port)

    def processes(self) -> dict[str, psutil.Process]:
        """Those that are alive now, by role."""
        found = {name: job.process for name, job in self.jobs.items() if job.process.poll() is None}
        if self._own_broker:
            found["broker"] = psutil.Process(self._own_broker.processes[-1].pid)
        if "trainer" in found:
            family = {child.pid: child for child in found["trainer"].children(recursive=True)}
            for role, name in _IN_THE_TRAINERS_LOG.items():
                pids = re.findall(rf"Started {name} \(pid (\d+)\)", self._trainer_log.read_text())
                if pids and int(pids[-1]) in family:
                    found[role] = family[int(pids[-1])]
        return found

    def folders(self) -> dict[str, Path]:
        """The folders that the loop fills, by what they hold."""
        found = {name: self.run_dir / name for name in ("snapshots", "sync")}
        found |= {"whole run": self.run_dir, "temporary": self._folder / "tmp"}
        return found | ({"topics": self._own_broker.folder} if self._own_broker else {})

    def kill(self, role: str) -> bool:
        """`kill -9`, unless that process is down already."""
        if role not in (alive := self.processes()):
            return False
        with suppress(psutil.NoSuchProcess):
            (self.jobs.get(role) or alive[role]).kill()
        return True

    def revive(self) -> None:
        for job in self.jobs.values():
            job.revive()

    def wait_until(self, is_done: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + _SECONDS_TO_START
        while not is_done():
            self.revive()
            if time.monotonic() > deadline:
                raise TimeoutError(f"gave up waiting for {what}")
            time.sleep(0.1)
