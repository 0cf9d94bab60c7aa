"""A server that runs as child processes on loopback, with its data and logs in one folder."""

import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Self

HOST = "127.0.0.1"


class Service(ABC):
    """Runs inside a `with` block, or from `start` to `stop`. Starting again keeps the data."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: list[subprocess.Popen[bytes]] = []

    def start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._launch()
        except BaseException:
            self.stop()
            raise

    def stop(self, *, kill: bool = False) -> None:
        while self.processes:
            process = self.processes.pop()
            process.kill() if kill else process.terminate()
            process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @abstractmethod
    def _launch(self) -> None: ...

    def _spawn(self, name: str, *command: str | Path) -> subprocess.Popen[bytes]:
        with open(self.folder / f"{name}.log", "ab") as log:
            # A process group of its own, so that Ctrl-C stops the clients before their server.
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )
        self.processes.append(process)
        return process

    def _wait_until(self, is_ready: Callable[[], bool], seconds: float = 180) -> None:
        deadline = time.monotonic() + seconds
        while not is_ready():
            if time.monotonic() > deadline or any(process.poll() for process in self.processes):
                raise ChildProcessError(f"{type(self).__name__} did not start: see the logs in {self.folder}")
            time.sleep(0.05)


def free_port() -> int:
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((HOST, port)) == 0
