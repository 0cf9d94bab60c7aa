"""The last release as a peer: its source, from the clone's history, run by the same Python and libraries."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scripts.benchmarks.speed.timing import seconds_of

COMMIT = "f003fc0"
RELEASE = f"the release, {COMMIT}"
OUR_TREE = Path(__file__).parents[3]


@contextmanager
def release_tree() -> Iterator[Path]:
    packed = subprocess.run(["git", "-C", OUR_TREE, "archive", COMMIT], check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
        archive.extractall(folder, filter="data")
        yield Path(folder)


def start(tree: Path, *arguments: object) -> subprocess.Popen[str]:
    """Start a command of `tree`, with the threads that a user gets. Its two outputs come as one."""
    environment = {key: value for key, value in os.environ.items() if "OMP_" not in key}
    return subprocess.Popen(
        [sys.executable, "-m", "monolith_torch", *map(str, arguments)],
        cwd=tree,
        env=environment | {"PYTHONPATH": str(tree), "PYTHONDONTWRITEBYTECODE": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(command: subprocess.Popen[str]) -> str:
    """Wait for it to succeed, and return what it printed."""
    printed, _ = command.communicate()
    assert command.returncode == 0, printed
    return printed


def seconds_of_command(*arguments: object, tree: Path = OUR_TREE) -> float:
    return seconds_of(lambda: finish(start(tree, *arguments)))
