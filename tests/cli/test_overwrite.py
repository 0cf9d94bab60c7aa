import json
import os
import signal

import pytest

import monolith_torch as mt
from monolith_torch.checkpoint.snapshots import require_snapshot
from monolith_torch.training.step import TrainStep
from tests.cli.commands import train
from tests.cli.test_signals import files_in
from tests.fault_drill import SETTINGS, Drill, Fault
from tests.training.runs import assert_same_weights

SYNTHETIC = ("data=synthetic", "data.rows=3000", "batch_size=256")


@pytest.mark.slow
def test_a_mistyped_topic_changes_nothing(tmp_path, new_topic, capsys):
    train(tmp_path, *SYNTHETIC)
    before = files_in(tmp_path)
    with pytest.raises(SystemExit, match="1"):
        train(tmp_path, *SYNTHETIC, "overwrite=true", "schedule=online", f"schedule.stream={new_topic()}x")
    assert "topic" in capsys.readouterr().err and files_in(tmp_path) == before


def test_after_sigterm_the_old_run_stands_and_resume_finishes_the_new(tmp_path, monkeypatch):
    run_dir, step = tmp_path / "run", TrainStep.step
    train(run_dir, *SYNTHETIC)
    old, settings = mt.load(run_dir).model, (run_dir / "settings.yaml").read_text()
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(TrainStep, "step", lambda *given: signal.raise_signal(signal.SIGTERM) or step(*given))
        train(run_dir, *SYNTHETIC, "seed=1", "overwrite=true")
    assert_same_weights(mt.load(run_dir).model, old)
    assert (run_dir / "settings.yaml").read_text() == settings
    train(run_dir, *SYNTHETIC, "seed=1", "resume=true")
    train(tmp_path / "whole", *SYNTHETIC, "seed=1")
    assert_same_weights(mt.load(run_dir).model, mt.load(tmp_path / "whole").model)
    assert "seed: 1" in (run_dir / "settings.yaml").read_text()


@pytest.mark.slow
def test_a_cluster_that_restarts_goes_on_with_the_new_run_and_never_the_old(tmp_path):
    with Drill(tmp_path) as drill:
        train(drill.run_dir, *SYNTHETIC, "model.dim=3")
        old = require_snapshot(drill.run_dir)
        drill.start("cluster=local", *SETTINGS, "overwrite=true")
        drill.inflict(Fault("worker 0", count=2))
        assert "Resumed" not in drill.log
        drill.inflict(Fault("server 1", "stage", count=2))
        assert "Resumed" in drill.log and require_snapshot(drill.run_dir) == old
        assert drill.finish() == [0]
        assert json.loads((drill.run_dir / "metrics.json").read_text())["examples"] == 32_000
        assert require_snapshot(drill.run_dir).step == 125 and "replacement" not in os.listdir(drill.run_dir)
