"""From starting Python to the end of the first step."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from scripts.benchmarks.speed.commands import start
from scripts.benchmarks.speed.timing import OURS, Result, alone, in_turn, seconds_of
from tests.criteo_file import write_criteo_file

PYTORCH = "`nn.Embedding` and Adam"
_PROGRAMS = {
    OURS: "import monolith_torch as mt; table = mt.DynamicEmbedding(16); kind = mt.optim.Adam",
    PYTORCH: "table = torch.nn.Embedding(1000, 16); kind = torch.optim.Adam",
}
_STEP = "optimizer = kind(table.parameters()); table(torch.arange(1000)).sum().backward(); optimizer.step()"
_ROWS = 1_000_000


def _seconds(name: str, cache: str, compiles: bool = False) -> float:
    def run() -> None:
        command = [sys.executable, "-c", f"import torch; {_PROGRAMS[name]}; {_STEP}"]
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        told = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stderr
        assert ("Compiling kernels" in told) == compiles, told

    return seconds_of(run)


def first_step(scale: float) -> list[Result]:
    with tempfile.TemporaryDirectory() as cache:
        cold = _seconds(OURS, cache, compiles=True)
        warm = in_turn({name: functools.partial(_seconds, name) for name in _PROGRAMS}, [cache] * 4)
    plain = float(np.median(warm[PYTORCH]))
    return [
        Result("First step, kernels cached", warm[OURS], PYTORCH, warm[PYTORCH]),
        Result("First step, kernels to compile", [cold], PYTORCH, [plain]),
    ]


def _command_seconds(file: Path) -> float:
    """The first step shows from outside by the delta that follows it."""
    with tempfile.TemporaryDirectory() as run_dir:
        started = time.perf_counter()
        settings = ["data=criteo", f"data.path={file}", f"run_dir={run_dir}", "sync_every=1"]
        with start("train", *settings) as command:
            while not any(Path(run_dir).glob("sync/files/*.arrow")):
                assert command.poll() is None, command.communicate()[0]
                time.sleep(0.01)
            command.kill()
            return time.perf_counter() - started


def command_start(scale: float) -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        write_criteo_file(file := Path(folder, "train.txt"), rows := round(_ROWS * scale))
        seconds = alone(_command_seconds, [file] * 4)
    work = f"`train` on {rows:,} rows of Criteo's format, to its first step"
    return [Result(work, seconds)]
