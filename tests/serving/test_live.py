import json
import os
import signal
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from monolith_torch.live.faults import plan_faults
from monolith_torch.live.loop import ROLES
from tests.cli.commands import run
from tests.streaming.topics import administer


def test_faults_are_seeded_and_reach_every_role():
    faults = plan_faults(10, ROLES, 900, seed=3)
    moments, victims = zip(*faults, strict=True)
    assert faults == plan_faults(10, ROLES, 900, seed=3) != plan_faults(10, ROLES, 900, seed=4)
    assert (
        Counter(victims) == dict.fromkeys(ROLES, 2) and list(moments) == sorted(moments) and moments[-1] < 600
    )


@pytest.mark.parametrize(
    ("key", "named"),
    [("faults=3", "duration"), ("rate=0", "rate"), ("work_dir=.", "work_dir"), ("duration=soon", "soon")],
)
def test_a_bad_key_is_named(capsys, key, named):
    with pytest.raises(SystemExit):
        run("live", key)
    assert named in capsys.readouterr().err


def test_a_missing_dependency_names_the_live_extra(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "kafka", None)
    with pytest.raises(SystemExit):
        run("live")
    assert "'live' extra" in capsys.readouterr().err


@pytest.mark.slow
def test_on_a_users_broker_it_survives_a_killed_joiner_and_leaves_no_topic(apache_kafka):
    seed = next(seed for seed in range(100) if plan_faults(1, ROLES, 6, seed)[0][1] == "joiner")
    keys = ["duration=6s", "rate=100", "faults=1", f"seed={seed}", f"broker={apache_kafka}"]
    printed = subprocess.check_output([sys.executable, "-m", "monolith_torch", "live", *keys], text=True)
    assert "kill -9 of the joiner" in printed and "gives the predictions of the trainer" in printed
    with administer(f"kafka://{apache_kafka}/any") as admin:
        assert not [name for name in admin.list_topics() if name.startswith("monolith-live")]


@pytest.mark.slow
def test_the_loop_learns_from_its_users_and_ctrl_c_leaves_nothing(tmp_path, tmp_path_factory):
    # PyTorch makes a cache folder of its own, by default in TMPDIR.
    folders = {"TMPDIR": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path_factory.mktemp("torch"))}
    with subprocess.Popen(
        [sys.executable, "-m", "monolith_torch", "live", "report_every=2s"],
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
