"""Follows the tutorial in one shell, and compares what it prints with what the page shows.

`python -m tests.test_tutorial` rewrites the page's outputs and plots from a new run.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from monolith_torch.live.service import free_port

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"
STEP = re.compile(r"^```(sh|python)\n(.*?)^```\n(\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
PLOTS = {"learning_curve.png": "runs/clicks", "replay.png": "."}
PORTS = ("8080", "8081", "9092")
NUMBER = r"-?\d[\d,]*(?:\.\d+)?(?:e-?\d+)?"


def follow(folder):
    """What each step prints."""
    steps, ports = STEP.findall(PAGE.read_text()), {port: str(free_port()) for port in PORTS}
    blocks = (code if kind == "sh" else f"python - <<'END'\n{code}END\n" for kind, code, *_ in steps)
    script = "".join(f"{{\n{block}}} > step{number}.txt\n" for number, block in enumerate(blocks))
    script = re.sub("|".join(ports), lambda found: ports[found[0]], script)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "MPLBACKEND": "agg", "no_proxy": "127.0.0.1"}
    shell = subprocess.Popen(["bash", "-euc", script], cwd=folder, env=environment, start_new_session=True)
    try:
        assert shell.wait() == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        subprocess.run(["noida-db", "down"], cwd=folder, env=environment, capture_output=True)
    return [(folder / f"step{number}.txt").read_text() for number in range(len(steps))]


def metrics_in(text):
    return [float(value) for value in re.findall(r"(?:auc|logloss|recall@10)'?:? (0\.\d+)", text)]


@pytest.mark.slow
def test_it_runs_and_prints_what_the_page_shows(tmp_path):
    printed = follow(tmp_path)
    for (*_, shown), own in zip(STEP.findall(PAGE.read_text()), printed, strict=True):
        assert re.sub(NUMBER, "0", own).split() == re.sub(NUMBER, "0", shown).split()
        assert metrics_in(own) == pytest.approx(metrics_in(shown), abs=0.005)
    before, after = (re.search(r'\{"outputs":\[.*', each)[0] for each in printed if '"outputs"' in each)
    assert before != after
    assert all((tmp_path / place / name).stat().st_size for name, place in PLOTS.items())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        outputs = iter(follow(Path(scratch)))
        for name, place in PLOTS.items():
            shutil.copyfile(Path(scratch, place, name), PAGE.parent / "images" / "tutorial" / name)

    def with_output(step):
        printed = next(outputs)
        return f"```{step[1]}\n{step[2]}```\n" + (f"\n```text\n{printed}```\n" if printed else "")

    PAGE.write_text(STEP.sub(with_output, PAGE.read_text()))
