import gc
import random
import shutil
import threading
import weakref

import numpy as np
import pytest
import torch

import monolith_torch as mt
from monolith_torch.errors import CorruptFileError
from monolith_torch.features import Statistic
from tests.serving.runs import (
    FEATURES,
    FORGETFUL,
    PROBE,
    assert_mirrors,
    clicks,
    damage,
    following,
    new_model,
    new_trainer,
    predictions_of,
    rows_of,
    store_in,
)
from tests.waiting import wait_until


def newest(run_dir, pattern):
    return max((run_dir / "sync").glob(pattern))


@pytest.mark.parametrize("seed", range(2))
def test_a_replica_mirrors_any_mix_of_training_forgetting_and_recovery(tmp_path, seed):
    chance = random.Random(seed)
    trainer = new_trainer(tmp_path, new_model(**FORGETFUL), sync_every=1)
    eager, lazy = following(tmp_path), following(tmp_path)
    for part in range(14):
        trainer.fit(clicks(part))
        if chance.random() < 0.3:
            store = store_in(trainer)
            store.remove("user", store.ids("user")[:5])
            trainer.sync()
        if chance.random() < 0.2:
            trainer = new_trainer(tmp_path, new_model(**FORGETFUL), sync_every=1, resume=True)
            trainer.sync()
        for predictor in (eager, lazy) if chance.random() < 0.25 else (eager,):
            predictor.refresh()
            assert_mirrors(predictor, trainer)
    stats = store_in(trainer).stats(["user", "item"])
    assert stats["user"]["expired"] and stats["item"]["evicted"] and stats["user"]["refused"]
    assert_mirrors(following(tmp_path), trainer)


def test_deltas_are_applied_in_place_and_only_once(tmp_path):
    trainer = new_trainer(tmp_path).fit(clicks(0))
    predictor = following(tmp_path)
    store = store_in(predictor)
    for part in range(1, 14):
        trainer.fit(clicks(part, rows=8))
        predictor.refresh()
    version = predictor.version
    predictor.refresh()
    assert predictor.version is version and store_in(predictor) is store
    assert_mirrors(predictor, trainer)


def test_a_replica_holds_weights_alone(tmp_path):
    new_trainer(tmp_path, new_model(**FORGETFUL), sync_every=None).fit(clicks(0))
    for table in store_in(following(tmp_path)).tables.values():
        assert len(table) and table.sketch.size == len(table.counts) == 0
        assert table.rows.shape[1] == 8 + 4 * table.config.dim


def test_rows_and_dense_weights_have_separate_intervals(tmp_path):
    trainer = new_trainer(tmp_path).fit(clicks(0))
    predictor = following(tmp_path)
    bias = predictor.model.first_order.bias.item()
    with torch.no_grad():
        trainer.model.first_order.bias += 1
    store_in(trainer).assign("user", np.array([777]), np.ones((1, 5), np.float32), 0)
    trainer.sync(dense=False)
    predictor.refresh()
    assert 777 in store_in(predictor).ids("user") and predictor.model.first_order.bias.item() == bias
    trainer.sync(dense=True)
    predictor.refresh()
    assert_mirrors(predictor, trainer)


def test_running_statistics_stay_exact_in_half_precision(tmp_path):
    features = FEATURES.plus(statistics=[Statistic("views", kind="count", key="tags")])
    trainer = new_trainer(tmp_path, new_model(features), sync_precision="float16", batch_size=4096)
    trainer.fit(clicks(0, 20_001, features))
    ours, theirs = (rows_of(store_in(each))["views.totals"] for each in [following(tmp_path), trainer])
    assert np.max(list(theirs.values())) > 4096 and ours == theirs


@pytest.mark.parametrize("pattern", ["deltas/*.json", "files/*.arrow", "files/*.dense.safetensors"])
@pytest.mark.parametrize("harm", [damage, lambda path: path.unlink()], ids=["corrupt", "gap"])
def test_damage_leaves_the_old_version_serving_until_the_next_base(tmp_path, pattern, harm):
    trainer = new_trainer(tmp_path).fit(clicks(0))
    predictor, before = following(tmp_path), predictions_of(trainer)
    trainer.fit(clicks(1))
    harm(newest(tmp_path, pattern))
    shutil.rmtree(tmp_path / "snapshots")
    trainer.sync()
    with pytest.raises(CorruptFileError, match=r"corrupt|missing|lacks delta"):
        predictor.refresh()
    np.testing.assert_array_equal(predictor.predict(PROBE), before)
    for _ in range(10):
        trainer.sync()
    predictor.refresh()
    assert_mirrors(predictor, trainer)


@pytest.mark.parametrize("damaged", [min, max], ids=["base", "delta"])
def test_the_snapshot_stands_in_for_the_damaged_log_of_a_finished_run(tmp_path, damaged):
    trainer = new_trainer(tmp_path).fit(clicks(0)).fit(clicks(1))
    damage(damaged((tmp_path / "sync/files").glob("*.arrow")))
    predictor = following(tmp_path)
    predictor.refresh()
    assert_mirrors(predictor, trainer)


def test_a_damaged_base_gives_way_to_the_one_before(tmp_path):
    trainer = new_trainer(tmp_path).fit(clicks(0))
    while len(list((tmp_path / "sync/bases").iterdir())) < 2:
        trainer.sync()
    damage(newest(tmp_path, "files/*.recipe.safetensors"))
    assert following(tmp_path).version.place == int(newest(tmp_path, "deltas/*").name[:10])


def test_a_trainer_that_went_back_takes_its_replicas_along(tmp_path):
    first = new_trainer(tmp_path / "run").fit(clicks(0))
    shutil.copytree(tmp_path / "run/snapshots", tmp_path / "earlier")
    first.fit(clicks(5))
    predictor = following(tmp_path / "run")
    ahead = predictor.version
    shutil.rmtree(tmp_path / "run/snapshots")
    (tmp_path / "earlier").rename(tmp_path / "run/snapshots")
    second = new_trainer(tmp_path / "run", resume=True)
    second.sync()
    predictor.refresh()
    assert predictor.version.step < ahead.step and predictor.version.number > ahead.number
    assert_mirrors(predictor, second)


@pytest.mark.parametrize("sync_every", [None, "1h"])
def test_another_run_in_the_folder_replaces_the_model(tmp_path, sync_every):
    old = new_trainer(tmp_path).fit(clicks(0))
    predictor = following(tmp_path)
    new = new_trainer(tmp_path, new_model(dim=6), overwrite=True, sync_every=sync_every)
    predictor.refresh()
    assert_mirrors(predictor, old)
    new.fit(clicks(1)).fit(clicks(2))
    predictor.refresh()
    assert_mirrors(predictor, new)


def test_a_run_that_goes_on_without_deltas_is_followed_by_its_snapshots(tmp_path):
    new_trainer(tmp_path).fit(clicks(0))
    predictor = following(tmp_path)
    trainer = new_trainer(tmp_path, resume=True, sync_every=None)
    for part in (1, 2):
        trainer.fit(clicks(part))
        predictor.refresh()
        assert_mirrors(predictor, trainer)


@pytest.mark.parametrize(
    "other", [{"dim": 6, "hidden": [8]}, {"dim": 4, "hidden": [9]}], ids=["rows", "dense"]
)
def test_a_run_that_does_not_fit_the_given_model_changes_nothing(tmp_path, other):
    trainer, own = new_trainer(tmp_path).fit(clicks(0)), new_model()
    predictor = following(tmp_path, model=own)
    new_trainer(tmp_path, mt.models.DeepFM(FEATURES, **other), overwrite=True).fit(clicks(1))
    with pytest.raises(mt.InputError, match="saved"):
        predictor.refresh()
    assert predictor.model is own
    assert_mirrors(predictor, trainer)


def test_it_waits_for_a_run_and_then_keeps_up_on_its_own(tmp_path):
    with mt.load(tmp_path / "run", follow=True, poll_every=0.01) as predictor:
        with pytest.raises(mt.InputError, match="run holds no model yet"):
            predictor.predict(PROBE)
        trainer = new_trainer(tmp_path / "run").fit(clicks(0)).fit(clicks(1))
        wait_until(lambda: predictor.version and predictor.version.step == 4)
        assert_mirrors(predictor, trainer)


def test_a_forgotten_predictor_stops_its_thread(tmp_path):
    before = set(threading.enumerate())
    predictor = following(tmp_path)
    (thread,) = set(threading.enumerate()) - before
    del predictor
    gc.collect()
    assert not thread.is_alive()


def test_a_reload_frees_the_old_rows_without_the_garbage_collector(tmp_path):
    new_trainer(tmp_path).fit(clicks(0))
    predictor = following(tmp_path)
    predictor.predict(PROBE)
    old = weakref.ref(store_in(predictor).tables["user"])
    new_trainer(tmp_path, resume=True).sync()
    gc.disable()
    try:
        predictor.refresh()
        assert old() is None
    finally:
        gc.enable()


def test_unknown_ids_get_a_prediction_and_no_row(tmp_path):
    trainer = new_trainer(tmp_path).fit(clicks(0))
    predictor = following(tmp_path)
    assert 0 < predictor.predict({"user": "new", "item": 10**15, "tags": "x", "price": None}).item() < 1
    assert_mirrors(predictor, trainer)
