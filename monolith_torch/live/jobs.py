"""Commands of `monolith-torch` as processes that are started again when they die."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_SECONDS_TO_STOP = 30


class Job:
    """Its log and its temporary files go in `folder`."""

    def __init__(self, name: str, folder: Path, *arguments: str) -> None:
        self.name, self.log = name, folder / f"{name.replace(' ', '-')}.log"
        self._arguments, self._scratch = arguments, folder / "tmp"
        self._was_killed = False
        self._scratch.mkdir(exist_ok=True)
        self._start()

    def kill(self) -> None:
        self._was_killed = True
        self.process.kill()
        self.process.wait()

    def revive(self) -> None:
        """Start it again after `kill`. Any other death is an error."""
        if self.process.poll() is None:
            return
        if not self._was_killed:
            tail = "\n".join(self.log.read_text().splitlines()[-10:])
            raise ChildProcessError(f"the {self.name} ended with status {self.process.returncode}:\n{tail}")
        self._was_killed = False
        self._start()

    def stop(self) -> None:
        """Ask it to end, and see to it that none of its processes outlives that."""
        if self.process.poll() is not None:
            return
        family = [self.process, *self.process.children(recursive=True)]
        self.process.terminate()
        for survivor in psutil.wait_procs(family, _SECONDS_TO_STOP)[1]:
            with suppress(psutil.NoSuchProcess):
                survivor.kill()

    def _start(self) -> None:
        with self.log.open("ab") as log:
            # A group of its own, so that Ctrl-C reaches only us, and the jobs end in order.
            self.process = psutil.Popen(
                [sys.executable, "-m", "monolith_torch", *self._arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"TMPDIR": str(self._scratch), "OMP_NUM_THREADS": "1"},
                process_group=0,
            )
