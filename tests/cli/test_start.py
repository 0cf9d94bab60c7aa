"""What a command spares itself at its start and its end, which only a process of its own can show."""

import json
import subprocess
import sys

import pytest

from tests.cli.commands import train

SMALL = ("data=synthetic", "data.rows=3000", "batch_size=256", "threads=1")
THEN_COMPILE = """
import sys, torch
from monolith_torch.cli.main import main
from monolith_torch.nn.eager import eager

hidden = eager(lambda: torch.compiler.is_compiling())
main(sys.argv[1:])
assert not hidden()
assert not sys.modules.keys() & {"torch._dynamo", "duckdb", "matplotlib"}
assert torch.compile(lambda: (torch.compiler.is_compiling(), hidden()), backend="eager")() == (True, False)
"""
ENDING = """
import atexit, sys, threading, time, types
from monolith_torch.cli import process

class Last:
    def __del__(self, write=sys.stdout.write):
        write("finalized")

last, sys.modules["torch"] = Last(), types.ModuleType("torch")
atexit.register(print, "handler")
threading.Thread(target=lambda: (time.sleep(0.05), print("thread"))).start()
{}
process.end_quickly(3)
sys.exit(3)
"""


@pytest.mark.slow
def test_a_run_loads_no_compiler_and_learns_the_same_as_with_it(tmp_path):
    import torch._dynamo  # noqa: F401

    subprocess.run([sys.executable, "-c", THEN_COMPILE, "train", f"run_dir={tmp_path}/a", *SMALL], check=True)
    without = json.loads((tmp_path / "a/metrics.json").read_text())
    assert without["test"] == train(tmp_path / "b", *SMALL)["test"]


@pytest.mark.parametrize(
    ("program", "last_words"),
    [("", ""), ("import own", "finalized"), ("log = open('log', 'w'); log.write('kept')", "finalized")],
)
def test_the_end_is_cut_short_only_where_nothing_can_be_lost(program, last_words, tmp_path):
    (tmp_path / "own.py").touch()
    command = [sys.executable, "-c", ENDING.format(program)]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (3, f"thread\nhandler\n{last_words}"), ended.stderr
    assert all(log.read_text() == "kept" for log in tmp_path.glob("log"))
