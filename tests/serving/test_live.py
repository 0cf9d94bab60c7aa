import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

from monolith_torch.live.faults import plan_faults
from monolith_torch.live.loop import ROLES


def test_faults_are_seeded_and_reach_every_role():
    faults = plan_faults(10, 900, seed=3)
    moments, victims = zip(*faults, strict=True)
    assert faults == plan_faults(10, 900, seed=3) != plan_faults(10, 900, seed=4)
    assert (
        Counter(victims) == dict.fromkeys(ROLES, 2) and list(moments) == sorted(moments) and moments[-1] < 600
    )


@pytest.mark.slow
def test_the_loop_learns_from_its_users_and_ctrl_c_leaves_nothing(tmp_path, tmp_path_factory):
    # PyTorch makes a cache folder of its own, by default in TMPDIR.
    folders = {"TMPDIR": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path_factory.mktemp("torch"))}
    with subprocess.Popen(
        [sys.executable, "-m", "scripts.live", "--report-every", "2"],
        cwd=Path(__file__).parents[2],
        env=os.environ | folders,
        stdout=subprocess.PIPE,
        text=True,
    ) as live:
        try:
            reports = (line.split() for line in live.stdout if line.endswith(" s\n"))
            assert any(int(report[1].replace(",", "")) and float(report[3]) > 0.6 for report in reports)
            (run_dir,) = tmp_path.glob("*/run")
            assert any(
                json.loads((run_dir / "metrics.json").read_text())["examples"] > 100_000 for _ in reports
            )
            family = psutil.Process(live.pid).children(recursive=True)
        finally:
            live.send_signal(signal.SIGINT)
        assert "answered, 0 failed" in live.stdout.read()
    assert live.returncode == 0 and len(family) >= 6
    assert not any(process.is_running() for process in family) and not list(tmp_path.iterdir())
