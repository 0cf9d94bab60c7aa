"""What is served has been trained, and a version names one model."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import monolith_torch as mt
from monolith_torch.checkpoint import snapshots
from tests.serving.runs import PROBE, assert_mirrors, clicks, following, new_model, new_trainer, store_in
from tests.training.runs import stopping_after

RELEASED = Path(__file__).parents[1] / "saved/format_1/run"


def crash(run_dir, steps, **options):
    """A run that publishes after each step, and dies after so many."""
    model = new_model()
    dies = stopping_after(model, steps + 1)
    trainer = new_trainer(run_dir, model, **{"sync_every": 1} | options)
    fit_until(dies, trainer, clicks(7, rows=640))


def fit_until(dies, trainer, data):
    """Each step waits for the uploads before it, so that the crash finds the same files every time."""

    def step(*_):
        for uploader in trainer._checkpoints._writer._uploaders():
            uploader.finish()
        return 1 / 0 if dies.is_set() else None

    trainer.model.register_forward_hook(step)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(data)


def test_no_two_models_have_one_version(tmp_path):
    predictor, answers = following(tmp_path), []

    def ask():
        predictor.refresh()
        for each in (predictor, following(tmp_path)):
            answers.append((each.version.number, each.predict(PROBE).tobytes()))

    for options in (
        {"sync_every": None},
        {"resume": True},
        {"resume": True, "sync_every": None},
        {"overwrite": True, "sync_every": None},
        {"overwrite": True},
    ):
        trainer = new_trainer(tmp_path, **options)
        for part in (len(answers), len(answers) + 1):
            trainer.fit(clicks(part))
            ask()
    crash(tmp_path, 4, resume=True)
    ask()
    new_trainer(tmp_path, resume=True, sync_every=None).fit(clicks(30))
    ask()
    numbers = [number for number, _ in answers]
    assert len(set(answers)) == len(set(numbers)) == 12 and numbers == sorted(numbers)


def test_a_folder_that_is_made_anew_is_served_after_its_first_pass_as_a_later_version(tmp_path):
    old = new_trainer(tmp_path).fit(clicks(0))
    predictor = following(tmp_path)
    before = predictor.version.number
    shutil.rmtree(tmp_path)
    crash(tmp_path, 3, snapshot_every=1)
    predictor.refresh()
    assert_mirrors(predictor, old)
    shutil.rmtree(tmp_path)
    new = new_trainer(tmp_path).fit(clicks(1))
    predictor.refresh()
    assert_mirrors(predictor, new)
    assert predictor.version.number > before


def test_nothing_is_served_before_the_first_step(tmp_path):
    crash(tmp_path / "died", 0)
    new_trainer(tmp_path / "saved").save()
    new_trainer(tmp_path / "synced").sync()
    assert [following(run_dir).version for run_dir in tmp_path.iterdir()] == [None] * 3


def test_the_untrained_base_of_a_released_log_is_not_served_alone(tmp_path):
    shutil.copytree(RELEASED / "sync", tmp_path / "sync", ignore=shutil.ignore_patterns("deltas"))
    assert following(tmp_path).version is None


def test_a_run_that_starts_again_for_want_of_a_snapshot_leaves_its_deltas_serving(tmp_path):
    crash(tmp_path, 8)
    assert snapshots.latest_snapshot(tmp_path) is None
    step = following(tmp_path).version.step
    crash(tmp_path, 1, resume=True)
    assert following(tmp_path).version.step == step > 1
    trainer = new_trainer(tmp_path, resume=True).fit(clicks(0))
    assert_mirrors(following(tmp_path), trainer)


def test_after_one_sync_replicas_keep_up_with_every_snapshot(tmp_path):
    model = new_model()
    trainer = new_trainer(tmp_path, model, sync_every=None, snapshot_every=2).fit(clicks(0))
    trainer.sync()
    predictor = following(tmp_path)
    trainer.fit(clicks(1))
    predictor.refresh()
    assert_mirrors(predictor, trainer)

    store_in(trainer).assign("user", np.array([777]), np.ones((1, 5), np.float32), 0)
    trainer.save()
    predictor.refresh()
    assert_mirrors(predictor, trainer)

    fit_until(stopping_after(model, 9), trainer, clicks(2, rows=640))
    assert following(tmp_path).version.step > predictor.version.step
    assert mt.load(tmp_path).predict(PROBE).tolist() != predictor.predict(PROBE).tolist()


def test_a_snapshot_that_meets_an_upload_has_its_delta_follow(tmp_path, monkeypatch):
    model = new_model()
    trainer = new_trainer(tmp_path, model, sync_every=None, snapshot_every=4).fit(clicks(0))
    trainer.sync()
    is_busy = property(lambda _: trainer.step <= 6)
    monkeypatch.setattr(type(trainer._checkpoints._writer), "is_publishing", is_busy)
    fit_until(stopping_after(model, 7), trainer, clicks(1, rows=640))
    assert snapshots.latest_snapshot(tmp_path).step == 6
    assert following(tmp_path).version.step == 8
