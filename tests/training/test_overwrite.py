"""The old run stands until the new one has earned its place."""

import shutil
import threading
from contextlib import suppress

import numpy as np
import pytest

import monolith_torch as mt
from monolith_torch.data.source import Chunk
from monolith_torch.errors import CorruptFileError
from monolith_torch.io import StoragePath, backends
from tests.serving.runs import (
    FEATURES,
    PROBE,
    assert_mirrors,
    clicks,
    following,
    new_model,
    new_trainer,
    predictions_of,
)
from tests.training.runs import stopping_after

LONG = clicks(1, rows=640)  # ten steps


def assert_holds(run_dir, trainer):
    assert_mirrors(mt.load(run_dir), trainer)
    assert_mirrors(following(run_dir), trainer)


def failing_at(model, step):
    crash = stopping_after(model, step)
    model.register_forward_hook(lambda *_: 1 / 0 if crash.is_set() else None)
    return model


def stopped_overwrite(run_dir):
    model = new_model(dim=6)
    return new_trainer(run_dir, model, overwrite=True, stop=stopping_after(model, 3)).fit(LONG)


def people_files(run_dir):
    paths = [run_dir / "metrics.json", *run_dir.glob("tensorboard/*")]
    return {path.name: path.read_bytes() for path in paths}


class Stream:
    """Batches of `LONG`, which claim that `backlog` more records wait."""

    rows, features, fingerprint = None, FEATURES, "stream"

    def __init__(self, batches, backlog=0):
        self._batches, self._backlog = batches, backlog

    def read(self, batch_size, position, share):
        examples = FEATURES.encode(next(LONG.raw()))
        for number in range(position.get("read", 0), self._batches):
            yield Chunk(examples.slice(number * 64, 64), {"read": number + 1}, self._backlog)

    def acknowledge(self, position):
        pass


def test_a_failed_pass_leaves_the_old_run_for_all_its_snapshots_and_deltas(tmp_path):
    old = new_trainer(tmp_path).fit(clicks(0))
    predictor, files = following(tmp_path), people_files(tmp_path)
    model = failing_at(new_model(dim=6), 8)
    with pytest.raises(ZeroDivisionError):
        new_trainer(tmp_path, model, overwrite=True, snapshot_every=2, sync_every=1).fit(LONG)
    predictor.refresh()
    assert_mirrors(predictor, old)
    assert_holds(tmp_path, old)
    assert people_files(tmp_path) == files


@pytest.mark.parametrize("place", ["tmp_path", "bucket"])
def test_a_stopped_overwrite_is_resumed_and_then_takes_over(request, place):
    run_dir = request.getfixturevalue(place)
    old = new_trainer(run_dir).fit(clicks(0))
    stopped_overwrite(run_dir).save()
    assert_holds(run_dir, old)
    resumed = new_trainer(run_dir, new_model(dim=6), resume=True)
    assert 0 < resumed.metrics["examples"] < 640
    assert_holds(run_dir, resumed.fit(LONG))
    assert resumed.metrics["examples"] == 640 and not (StoragePath(run_dir) / "replacement").exists()


def test_after_an_overwrite_that_saved_nothing_the_old_run_is_resumed(tmp_path):
    old = new_trainer(tmp_path).fit(clicks(0))
    stopped_overwrite(tmp_path)
    with pytest.raises(ZeroDivisionError):
        new_trainer(tmp_path, failing_at(new_model(), 1), overwrite=True).fit(LONG)
    assert_mirrors(following(tmp_path), new_trainer(tmp_path, resume=True))
    assert_holds(tmp_path, old)


def test_the_first_of_several_passes_is_enough(tmp_path):
    new_trainer(tmp_path).fit(clicks(0))
    with pytest.raises(ZeroDivisionError):
        new_trainer(tmp_path, failing_at(new_model(), 15), overwrite=True).fit(LONG, epochs=2)
    assert 10 <= following(tmp_path).version.step < 15


def test_online_it_takes_training_and_a_snapshot(tmp_path):
    old = new_trainer(tmp_path).fit(clicks(0))
    new_trainer(tmp_path, overwrite=True).fit_online(Stream(0))
    with pytest.raises(ZeroDivisionError):
        new_trainer(tmp_path, failing_at(new_model(), 5), overwrite=True, sync_every=1).fit_online(Stream(9))
    model = new_model()
    stopped = new_trainer(tmp_path, model, overwrite=True, stop=stopping_after(model, 1))
    stopped.fit_online(Stream(9, backlog=10_000))
    assert_holds(tmp_path, old)
    with pytest.raises(ZeroDivisionError):
        model = failing_at(new_model(), 8)
        new_trainer(tmp_path, model, overwrite=True, snapshot_every=5).fit_online(Stream(9))
    assert following(tmp_path).version.step == 5


def test_save_replaces_a_run_only_with_a_trained_model(tmp_path):
    old = new_trainer(tmp_path).fit(clicks(0))
    model, stop = new_model(), threading.Event()
    trainer = new_trainer(None, model, sync_every=None, stop=stop)
    stop.set()
    for _ in range(2):
        with pytest.raises(mt.InputError, match="yet to finish a pass"):
            trainer.save(tmp_path, overwrite=True)
        trainer.fit(LONG)
    assert_holds(tmp_path, old)
    stop.clear()
    trainer.fit(LONG).save(tmp_path, overwrite=True)
    assert_holds(tmp_path, trainer)
    # A model from a loop of one's own has made no step under this trainer.
    new_trainer(None, old.model, sync_every=None).save(tmp_path, overwrite=True)
    assert_holds(tmp_path, old)


def test_a_kill_after_any_write_leaves_one_whole_run_and_resuming_ends_with_the_new(tmp_path, monkeypatch):
    run_dir, states, lock = tmp_path / "run", [], threading.RLock()
    old = new_trainer(run_dir).fit(clicks(0))
    old_events = set(people_files(run_dir)) - {"metrics.json"}
    stopped_overwrite(run_dir)

    def copying(call):
        def copy_afterwards(backend, path, *rest):
            with lock:
                call(backend, path, *rest)
                if "/tickets/" not in path:
                    with suppress(shutil.Error):  # another thread's draft may go meanwhile
                        states.append(
                            shutil.copytree(run_dir, tmp_path / str(len(states)), dirs_exist_ok=True)
                        )

        return copy_afterwards

    with monkeypatch.context() as patch:
        for name in ("rename", "remove", "remove_tree"):
            patch.setattr(backends.Local, name, copying(getattr(backends.Local, name)))
        new = new_trainer(run_dir, new_model(dim=6), resume=True).fit(LONG)
    models, seen = [predictions_of(each).tolist() for each in (old, new)], []
    for state in states:
        seen.append(models.index(mt.load(state).predict(PROBE).tolist()))
        assert following(state).predict(PROBE).tolist() in models
        new_trainer(state, new_model(dim=6), resume=True).fit(LONG)
        np.testing.assert_array_equal(following(state).predict(PROBE), models[1])
        assert not old_events & set(people_files(state)) and not (state / "replacement").exists()
    assert seen == sorted(seen) and set(seen) == {0, 1}


@pytest.mark.parametrize("resume", [False, True, "model"])
@pytest.mark.parametrize(
    "lost", ["snapshots/*.json", "snapshots/* metrics.json", "snapshots/*.json tickets/* metrics.json"]
)
def test_a_run_whose_manifests_are_gone_never_starts_afresh(tmp_path, lost, resume):
    new_trainer(tmp_path, sync_every=None).fit(clicks(0))
    for path in [path for pattern in lost.split() for path in tmp_path.glob(pattern)]:
        path.unlink()
    with pytest.raises(CorruptFileError, match="damaged run"):
        new_trainer(tmp_path, resume=resume)
    assert_holds(tmp_path, new_trainer(tmp_path, overwrite=True).fit(clicks(1)))


def test_a_run_that_was_killed_within_its_first_snapshot_starts_again(tmp_path):
    with pytest.raises(ZeroDivisionError):
        new_trainer(tmp_path, failing_at(new_model(), 2)).fit(LONG)
    (StoragePath(tmp_path) / "snapshots/0000000001-abcdef.dense.safetensors").write_bytes(b"")
    assert_holds(tmp_path, new_trainer(tmp_path, resume=True).fit(LONG))
