"""`kill -9` at each turn of a hold and of a rollback leaves old and new replicas on a good version."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import monolith_torch as mt
from tests.guard.runs import auc, hold_of
from tests.serving.runs import following

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("workers", [1, 2])
def test_replicas_stay_on_a_good_version(tmp_path, workers):
    run_dir = tmp_path / "run"

    def train(kill, stop):
        line = [sys.executable, "-m", "tests.guard.killed", tmp_path, str(workers), kill, str(stop)]
        ended = subprocess.run(line, cwd=Path(__file__).parents[2], start_new_session=True)
        assert ended.returncode == (-signal.SIGKILL if kill else 0)
        replica.refresh()
        with following(run_dir) as new:
            aucs = auc(replica), auc(new)
        assert min(aucs) > 0.72
        return min(aucs)

    with following(run_dir) as replica:
        train("holds/:-1", 44)
        held = train("holds/:1", 44)
        assert hold_of(run_dir).is_on
        assert train("snapshots/:2", 44) == train("", 44) == held
        mt.rollback(run_dir, skip=True)
        # Before and after the snapshot from which it goes on, and then as the hold is lifted.
        for kill in (
            ("snapshots/:-1", "snapshots/:1", "holds/:1", "bases/:1") if workers == 1 else ("snapshots/:1",)
        ):
            assert train(kill, 80) >= held - 0.005
        assert train("", 80) > held - 0.005 and not hold_of(run_dir).is_on
    assert 70_000 <= json.loads((run_dir / "metrics.json").read_text())["examples"] <= 72_000
