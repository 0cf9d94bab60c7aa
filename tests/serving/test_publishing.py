import errno
import json
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import monolith_torch as mt
from monolith_torch.checkpoint import writer
from monolith_torch.checkpoint.snapshots import DeltaLog
from monolith_torch.checkpoint.versions.rows import read_changes
from monolith_torch.table.change import Shard
from tests.serving.runs import (
    FORGETFUL,
    assert_mirrors,
    clicks,
    following,
    new_model,
    new_trainer,
    rows_of,
    store_in,
)
from tests.serving.telltale import TelltaleRun


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_delta_holds_exactly_the_touched_and_the_removed(tmp_path, precision):
    trainer = new_trainer(tmp_path, sync_precision=precision).fit(clicks(0))
    before = rows_of(store_in(trainer))
    store_in(trainer).remove("item", np.array([gone := min(before["item"])]))
    trainer.sync(dense=False)
    trainer.fit(clicks(1, rows=8))
    after, log = rows_of(store_in(trainer)), DeltaLog(tmp_path)
    removal, _, training = (log.deltas.read(name) for name in log.deltas.names()[-3:])
    assert [(c.table, len(c.ids), c.removed.tolist()) for c in read_changes(removal, Shard())] == [
        ("item", 0, [gone])
    ]
    changes = {change.table: change for change in read_changes(training, Shard())}
    for table, rows in after.items():
        change, touched = changes[table], [id for id in rows if rows[id] != before[table].get(id)]
        assert sorted(change.ids) == touched and change.state is None and change.weights.dtype == precision
        assert change.weights.tolist() == np.array([rows[id] for id in change.ids], precision).tolist()


def test_a_trainer_publishes_before_its_first_step(tmp_path):
    new_trainer(tmp_path).fit(clicks(0))
    seen, model = [], new_model()
    model.register_forward_pre_hook(
        lambda *_: seen.append(trainer._checkpoints._writer.publisher.finish() or following(tmp_path).version)
    )
    before, trainer = following(tmp_path).version, new_trainer(tmp_path, model, resume=True)
    trainer.fit(clicks(1, rows=8))
    assert seen[0].step == before.step and seen[0].lineage != before.lineage


def test_old_deltas_fold_into_bases(tmp_path):
    run, most = TelltaleRun(tmp_path), 0
    for _ in range(60):
        run.advance()
        most = max(most, sum(path.is_file() for path in tmp_path.rglob("*")))
    bases = [
        json.loads(path.read_text())["summary"]["step"] for path in sorted(tmp_path.glob("sync/bases/*"))
    ]
    assert len(bases) == 2 and bases[-1] > 50 and most < 80


def before_each_delta(monkeypatch, action):
    commit = writer.write_manifest

    def commit_later(folder, *rest):
        if Path(folder).parent.name == "sync":
            action()
        return commit(folder, *rest)

    monkeypatch.setattr(writer, "write_manifest", commit_later)


def test_a_slow_folder_holds_up_no_step(tmp_path, monkeypatch):
    trained, model, steps = threading.Event(), new_model(), []
    before_each_delta(monkeypatch, trained.wait)
    model.register_forward_hook(lambda *_: steps.append(1) or (trained.set() if len(steps) == 10 else None))
    trainer = new_trainer(tmp_path, model, sync_every=1).fit(clicks(0, rows=640))
    assert following(tmp_path).version.number <= 3
    assert_mirrors(following(tmp_path), trainer)


def test_a_failed_delta_stops_no_training_and_hides_no_snapshot(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    trainer = new_trainer(tmp_path).fit(clicks(0))
    predictor = following(tmp_path)
    with monkeypatch.context() as patch:
        before_each_delta(patch, full)
        trainer.fit(clicks(1))
        with pytest.raises(OSError, match="No space"):
            trainer.sync()
    predictor.refresh()
    assert_mirrors(predictor, trainer)
    store_in(trainer).remove("user", np.arange(30))
    trainer.sync()
    predictor.refresh()
    assert_mirrors(predictor, trainer)


@pytest.mark.slow
def test_a_replica_mirrors_resharding_and_the_loss_of_a_server(tmp_path):
    model = new_model(**FORGETFUL)
    trainer, predictor = new_trainer(tmp_path, model, sync_every=1).fit(clicks(0)), following(tmp_path)
    for part, servers in [(1, 3), (4, 2)]:
        with mt.local_cluster(model, servers, transport="flight", recovery="shard") as cluster:
            trainer.fit(clicks(part))
            store_in(trainer).assign("user", np.arange(900, 940), np.ones((40, 5), np.float32), 2 * 10**12)
            trainer.sync()
            predictor.refresh()
            assert_mirrors(predictor, trainer)
            os.kill(cluster.pids[0], signal.SIGKILL)
            trainer.fit(clicks(part + 1))
            predictor.refresh()
            assert_mirrors(predictor, trainer)
            assert 0 < (store_in(predictor).ids("user") >= 900).sum() < 40
            store_in(trainer).remove("user", np.arange(900, 940))
    trainer.fit(clicks(6))
    predictor.refresh()
    assert_mirrors(predictor, trainer)


@pytest.mark.slow
def test_half_precision_costs_movielens_no_auc(tmp_path, real_data):
    train, test = mt.data.movielens(real_data / "ml-1m.zip").split_randomly(0.8)
    trainer = mt.Trainer(
        mt.models.DeepFM(train.features),
        run_dir=tmp_path,
        sync_every="1s",
        sync_precision="float16",
        progress=False,
    )
    exact, predictor = trainer.fit(train).evaluate(test)["auc"], following(tmp_path)
    blocks = list(test.raw())
    labels = np.concatenate([test.features.encode(block)["liked"] for block in blocks])
    halved = np.concatenate([predictor.predict(block) for block in blocks])
    assert exact > 0.75 and abs(roc_auc_score(labels, halved) - exact) < 0.0005
    assert rows_of(store_in(predictor)) != rows_of(store_in(trainer))


@pytest.mark.slow
def test_a_run_on_hdfs_is_followed(hdfs):
    run_dir = f"{hdfs.url}/followed"
    trainer = new_trainer(run_dir).fit(clicks(0))
    predictor = following(run_dir)
    for part in range(1, 13):
        store_in(trainer).remove("user", np.array([part]))
        trainer.sync()
        predictor.refresh()
        assert_mirrors(predictor, trainer)
