"""The commands, as processes that a test may kill or within the test's own."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.cli import commands


def arguments(command, settings):
    def typed(value):
        return json.dumps(value) if isinstance(value, bool | None) else value

    return [command, *(f"{key}={typed(value)}" for key, value in settings.items())]


@contextmanager
def running(command, settings, **options):
    """The process, which gets `kill -9` when the block ends."""
    line = [sys.executable, "-m", "monolith_torch", *arguments(command, settings)]
    with subprocess.Popen(line, text=True, cwd=Path(__file__).parents[2], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def run(command, settings):
    with running(command, settings, stdout=subprocess.PIPE) as process:
        output, _ = process.communicate()
    assert process.returncode == 0
    return output


def call(command, settings):
    """As `run`, without waiting for torch to be imported again."""
    commands.run(*arguments(command, settings))
