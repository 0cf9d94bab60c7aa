"""The held-out rows are stored while the run trains."""

import threading

import pandas as pd
import pytest

import monolith_torch as mt
from monolith_torch.training import schedules
from monolith_torch.training.progress.holdout import Holdout
from tests.training.runs import deepfm, stream, trainer_of


def test_steps_do_not_wait_for_them_and_a_snapshot_does(tmp_path, monkeypatch):
    data, has_stepped, write, snapshots = stream(1000), threading.Event(), Holdout._write, []

    class Stepped(mt.callbacks.Callback):
        def on_step(self, trainer, step):
            has_stepped.set()

    def late(*arguments):
        assert has_stepped.wait(60)
        write(*arguments)
        snapshots.append(list(tmp_path.glob("snapshots/*")))

    monkeypatch.setattr(Holdout, "_write", late)
    trainer = trainer_of(deepfm(data), run_dir=tmp_path, snapshot_every=1, callbacks=[Stepped()])
    schedules.batch(trainer, data, 1, 0, holdout=0.2, validation=0.1)
    assert snapshots == [[]] and len(list(tmp_path.glob("held_out/*"))) == 1
    assert trainer.metrics["test"] == trainer.evaluate(data.split_by_time(0.8)[1])


def test_a_bad_one_is_named_and_nothing_is_left(tmp_path):
    rows = pd.DataFrame({"user": range(1000), "click": [0, 1] * 499 + [0, 7]})
    rows.to_parquet(tmp_path / "log.parquet", row_group_size=50)
    data = mt.data.files(tmp_path / "log.parquet", ids=["user"], labels=["click"])
    with pytest.raises(mt.InputError, match="row 1000, column 'click'"):
        schedules.batch(trainer_of(deepfm(data), run_dir=tmp_path / "run"), data, 1, 0)
    assert not [*tmp_path.glob("run/held_out/*"), *tmp_path.glob("run/snapshots/*")]
