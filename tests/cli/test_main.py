import subprocess
import sys

import pytest

from monolith_torch.cli.main import COMMANDS
from tests.cli.commands import run

GOOD = "user,click\n" + "1,0\n2,1\n" * 5
TRAIN = ["train", "run_dir=run", "data.path=log.csv", "data.ids=[user]", "data.labels=[click]"]


@pytest.mark.parametrize(
    ("content", "arguments", "named"),
    [
        (GOOD, [*TRAIN, "data.path=lost.csv"], ["lost.csv"]),
        (GOOD, [*TRAIN, "data.ids=[item]"], ["log.csv", "item"]),
        (GOOD + "3,5\n", TRAIN, ["log.csv", "row 11", "click"]),
        (GOOD + "2.5,1\n", TRAIN, ["log.csv", "user", "2.5"]),
        ("", TRAIN, ["log.csv"]),
        ("user,click\n", TRAIN, ["log.csv"]),
        (GOOD, [*TRAIN, "schedule.epoch=2"], ["schedule.epoch"]),
        (GOOD, [*TRAIN, "table.mincount=2"], ["table.mincount"]),
        (GOOD, [*TRAIN, "model.dimension=2"], ["model.dimension"]),
        (GOOD, [*TRAIN, "model.dim=wide"], ["dim", "wide"]),
        (GOOD, [*TRAIN, "model.dim=0"], ["dim"]),
        (GOOD, [*TRAIN, "model=deepfn"], ["deepfn", "deepfm"]),
        (GOOD, [*TRAIN, "model._target_=nowhere.Model"], ["nowhere.Model"]),
        (GOOD, [*TRAIN, "batch_size=many"], ["batch_size", "many"]),
        (GOOD, [*TRAIN, "schedule.slices=5"], ["schedule.slices", "batch"]),
        (GOOD, [*TRAIN, "schedule=replay"], ["100 slices"]),
        (GOOD, [*TRAIN, "table.expire_after=1d"], ["timestamp"]),
        (GOOD, [*TRAIN, "snapshot_every=soon"], ["snapshot_every"]),
        (GOOD, [*TRAIN, "optimizer.rows.lr=-1"], ["lr"]),
        (GOOD, [*TRAIN, "run_dir=log.csv"], ["log.csv", "file"]),
        (GOOD, [*TRAIN, "epochs"], ["epochs"]),
        (GOOD, ["train", "data=synthetic"], ["run_dir"]),
        (GOOD, ["train", "data=criteo", "run_dir=run"], ["data.path"]),
        (GOOD, ["predict", "run_dir=run", "input=log.csv", "output=out.csv"], ["run", "no saved model"]),
        (GOOD, ["inspect", "run_dir=log.csv"], ["log.csv"]),
        (GOOD, ["fit"], ["fit", "train"]),
    ],
)
def test_bad_input_gets_one_line_that_names_it(tmp_path, monkeypatch, capsys, content, arguments, named):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text(content)
    with pytest.raises(SystemExit) as exited:
        run(*arguments)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "Compiling" not in line]
    assert exited.value.code == 1 and line.startswith("error: ")
    assert all(name in line for name in named), line
    assert not list(tmp_path.glob("run/snapshots/*"))


def test_help_imports_neither_torch_nor_numba():
    program = f"""
import contextlib, sys
from monolith_torch.cli.main import main
for arguments in [[], *([name] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main([*arguments, "--help"])
assert not {{"torch", "numba"}} & set(sys.modules)
"""
    shown = subprocess.run(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    assert shown.count("Keys (key=value)") == len(COMMANDS)


def test_a_command_says_nothing_but_its_log_to_the_end(tmp_path):
    """A library's warning would show here, and so would its report of objects that outlived Python."""
    (tmp_path / "log.csv").write_text(GOOD)
    command = [sys.executable, "-m", "monolith_torch", *TRAIN]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "Full snapshot" in said
    assert {line.split()[0] for line in said.splitlines()} <= {"Compiling", "batch:", "Full"}, said
