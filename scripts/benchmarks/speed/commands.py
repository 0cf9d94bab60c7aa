"""Running `monolith-torch` in a process of its own, as a user does."""

import os
import subprocess
import sys

from scripts.benchmarks.speed.timing import seconds_of


def start(*arguments: object) -> subprocess.Popen[str]:
    """Start a command with the default threads and cached bytecode. Its stderr is merged into its stdout."""
    environment = {key: value for key, value in os.environ.items() if "OMP_" not in key}
    return subprocess.Popen(
        [sys.executable, "-m", "monolith_torch", *map(str, arguments)],
        env=environment | {"PYTHONDONTWRITEBYTECODE": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(command: subprocess.Popen[str]) -> str:
    """Wait for it to succeed, and return what it printed."""
    printed, _ = command.communicate()
    assert command.returncode == 0, printed
    return printed


def seconds_of_command(*arguments: object) -> float:
    return seconds_of(lambda: finish(start(*arguments)))
