"""Bad data never reaches a replica, and a hold ends only when it should."""

import logging
import socket

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

import monolith_torch as mt
from monolith_torch.features import Label
from monolith_torch.features.batch import Batch
from monolith_torch.tasks import Tasks
from monolith_torch.training.guard.guard import Guard
from monolith_torch.training.guard.monitor import Monitor, WorkerStep
from monolith_torch.training.workers import WorkerGroup
from tests.cli import commands
from tests.guard.played import FAULTS, Played
from tests.guard.runs import (
    FEATURES,
    HISTORY,
    Each,
    auc,
    frame,
    history,
    hold_of,
    played,
    rows,
    same,
    trainer_of,
)
from tests.serving.client import connect, metrics_of, serving
from tests.serving.runs import following
from tests.waiting import wait_until

flipped = FAULTS["flipped labels"]


@pytest.mark.parametrize(
    ("fault", "sign"),
    [
        ("flipped labels", "'click'"),
        ("all-zero labels", "'click'"),
        ("a missing id", "'item_id'"),
        ("a missing number", "'price'"),
    ],
)
def test_a_burst_is_never_served_and_the_run_recovers_by_itself(tmp_path, caplog, fault, sign):
    seen = []

    def look(trainer):
        if trainer.step > HISTORY // 1000 and trainer.step % 2:
            replica.refresh()
            seen.append((auc(replica), replica.version.hold))

    with following(tmp_path) as replica:
        trainer = trainer_of(tmp_path, sync_every=1, dense_sync_every=1, callbacks=[Each(look)]).fit(
            history()
        )
        trainer.fit_online(played(rows(0, 6), FAULTS[fault](rows(6, 14)), rows(14, 110)), drain=True)
        replica.refresh()
        assert replica.version.step == trainer.step and replica.version.hold is None
    aucs, reasons = zip(*seen, strict=True)
    assert min(aucs) > aucs[2] - 0.02
    assert min(each for each, reason in seen if reason) > aucs[2] - 0.005
    assert sign in next(filter(None, reasons)) and caplog.text.count("The guard holds") == 1
    assert trainer.metrics["examples"] == HISTORY + 110_000


def test_without_the_guard_the_burst_is_served(tmp_path):
    trainer_of(tmp_path, guard=False).fit(history()).fit_online(played(flipped(rows(0, 60))), drain=True)
    assert auc(mt.load(tmp_path)) < 0.4


def test_a_model_that_has_adapted_stays_held_until_it_is_promoted(tmp_path, capsys):
    trainer = trainer_of(tmp_path, sync_every=5).fit(history())
    good = mt.load(tmp_path)
    trainer.fit_online(played(flipped(rows(0, 80))), drain=True)
    newest = mt.versions(tmp_path).iloc[-1]
    assert newest.auc > 0.65 and newest.note == "held back"
    assert same(mt.load(tmp_path), good) and "held" in trainer.metrics
    warm = mt.Trainer(mt.models.DeepFM(FEATURES, dim=4, hidden=[8]), warm_start=tmp_path, progress=False)
    assert warm.evaluate(frame(rows(0, 5)))["auc"] > 0.7

    with serving(tmp_path, token="secret") as client:
        assert client.get("/healthz").json() == {
            "status": "held",
            "version": hold_of(tmp_path).version,
            "step": 20,
        }
        client.headers["Authorization"] = "Bearer secret"
        assert "'click'" in client.get("/healthz").json()["reason"]
        assert metrics_of(client)["monolith_model_held",] == 1
        commands.run("inspect", f"run_dir={tmp_path}")
        assert "held at version" in " ".join(capsys.readouterr().out.split())
        commands.run("promote", f"run_dir={tmp_path}")
        wait_until(
            lambda: client.get("/healthz").json() == {"status": "ok", "version": newest.version, "step": 100}
        )
    # What was promoted is normal from then on.
    trainer_of(tmp_path, resume=True).fit_online(played(flipped(rows(0, 100))), drain=True)
    assert not hold_of(tmp_path).is_on and auc(mt.load(tmp_path)) < 0.4
    with pytest.raises(mt.InputError, match="is not held"):
        mt.promote(tmp_path)


def test_a_hold_outlasts_resumes_and_pruning(tmp_path):
    options = {"snapshot_every": 2, "snapshots_kept": 1}
    stream = rows(0, 15), flipped(rows(15, 40))
    trainer_of(tmp_path, sync_every=1, **options).fit(history()).fit_online(played(*stream), drain=True)
    hold, good = hold_of(tmp_path), mt.load(tmp_path)
    for sync_every, stop in ((None, 50), (1, 60)):
        resumed = trainer_of(tmp_path, resume=True, sync_every=sync_every, **options)
        resumed.fit_online(played(*stream, flipped(rows(40, stop))), drain=True)
        with following(tmp_path) as replica:
            assert (
                hold_of(tmp_path) == hold and replica.version.number == hold.version and same(replica, good)
            )
    assert mt.load(tmp_path, version=hold.snapshot)


def test_a_run_that_overwrites_a_held_one_is_served(tmp_path):
    trainer_of(tmp_path).fit(history()).fit(frame(flipped(rows(0, 5))))
    with following(tmp_path) as replica:
        assert replica.version.hold
        trainer_of(tmp_path, overwrite=True).fit(frame(flipped(rows(0, 30))))
        replica.refresh()
        assert replica.version.hold is None and auc(replica) < 0.4


def test_a_daily_job_is_held_for_a_bad_day_and_goes_on_after_good_ones(tmp_path):
    def train(name, table):
        table.to_pandas().to_csv(tmp_path / name, index=False)
        features = "data.ids=[user_id,item_id]", "data.labels=[click]", "data.timestamp=timestamp"
        commands.run(
            "train",
            f"data.path={tmp_path / name}",
            *features,
            f"run_dir={tmp_path / 'run'}",
            "resume=true",
            "batch_size=500",
        )
        return mt.load(tmp_path / "run")

    train("1.csv", rows(0, 20))
    good = train("2.csv", rows(20, 30))
    assert not hold_of(tmp_path / "run").is_on
    # The holdout is flipped too, and the new model fits it better than the old one does.
    assert auc(train("3.csv", flipped(rows(30, 50)))) > auc(good) - 0.002
    commands.run("rollback", f"run_dir={tmp_path / 'run'}")
    assert auc(train("4.csv", rows(50, 70))) > auc(good) - 0.005
    assert not hold_of(tmp_path / "run").is_on


def test_a_run_on_broken_data_does_not_replace_another(tmp_path):
    trainer_of(tmp_path).fit(history())
    old = mt.load(tmp_path)
    for options in ({"overwrite": True}, {"resume": True}):
        trainer_of(tmp_path, **options).fit_online(played(rows(0, 15), flipped(rows(15, 25))), drain=True)
        assert same(mt.load(tmp_path), old) and not hold_of(tmp_path).number


def test_new_rows_are_watched_among_known_ones(tmp_path):
    data = frame(pa.concat_tables([rows(0, 30), flipped(rows(30, 40))]))
    trainer_of(tmp_path).fit(data.head(20_000)).fit(data)
    assert hold_of(tmp_path).is_on and auc(mt.load(tmp_path)) > 0.7


def test_the_guard_still_watches_after_going_back_to_a_promoted_version(tmp_path):
    def day(table):
        trainer_of(tmp_path, resume=True).fit(frame(table))
        return hold_of(tmp_path).is_on

    assert [day(rows(0, 20)), day(flipped(rows(20, 50)))] == [False, True]
    mt.promote(tmp_path)
    assert day(FAULTS["a missing id"](flipped(rows(50, 55))))
    mt.rollback(tmp_path)
    assert [day(flipped(rows(55, 70))), day(FAULTS["all-zero labels"](rows(70, 75)))] == [False, True]


@pytest.mark.parametrize("review_at", [103, 106], ids=["within the burst", "after it"])
def test_a_young_held_model_does_not_make_good_data_look_bad(tmp_path, monkeypatch, review_at):
    """It also keeps a tensor of its last step, as a model with an auxiliary loss may."""
    monkeypatch.setattr(Guard, "is_due", lambda guard, step: guard.keeper.has_news or step == review_at)

    class Keeping(mt.models.DeepFM):
        def forward(self, batch):
            self.last = super().forward(batch)
            return self.last

    trainer = trainer_of(
        tmp_path, Keeping(FEATURES, dim=4, hidden=[8]), snapshot_every=None, optimizer={"rows": {"lr": 0.01}}
    )
    trainer.fit_online(played(rows(0, 2)), drain=True)
    trainer.fit_online(played(rows(0, 100), flipped(rows(100, 103)), rows(103, 150)), drain=True)
    assert (hold_of(tmp_path).number, hold_of(tmp_path).is_on) == (2, False)
    assert all(100_000 <= start < stop <= 103_000 for _, start, stop in trainer._guard._stretches)


def test_a_resumed_run_that_overfits_is_held(tmp_path):
    log = rows(0, 6).to_pandas().assign(noise=np.arange(6000) % 4000, more=np.arange(6000) % 3999)
    train, test = mt.data.frame(
        log, ids=["user_id", "item_id", "noise", "more"], labels=["click"]
    ).split_by_time(2 / 3)
    for epochs, is_held in ((1, False), (25, True)):
        model = mt.models.DeepFM(train.features)
        trainer_of(tmp_path, model, resume=True, batch_size=250, snapshots_kept=1).fit(
            train, epochs
        ).evaluate(test)
        assert hold_of(tmp_path).is_on == is_held
    assert "on the test rows" in hold_of(tmp_path).reason


def test_a_flag_and_an_hour_may_become_0(tmp_path):
    log = rows(0, 40).to_pandas()
    log = log.assign(is_weekend=1.0 * (log.index < 30_000), hour=(21 + log.index // 10_000) % 24)
    data = mt.data.frame(log, ids=["user_id", "item_id"], numbers=["is_weekend", "hour"], labels=["click"])
    stream = Played(data.features, data.features.tabulate(log))
    trainer_of(tmp_path, mt.models.DeepFM(data.features)).fit_online(stream, drain=True)
    assert not hold_of(tmp_path).number


@pytest.mark.parametrize("kind", ["regression", "multiclass", "retrieval"])
def test_other_tasks_are_held_when_their_labels_vanish(tmp_path, kind):
    label = Label(
        "click",
        **{"regression": {"kind": kind}, "multiclass": {"kind": kind, "classes": [0, 1]}}.get(kind, {}),
    )
    features = mt.Features(["user_id", "item_id"], labels=[label])
    model = (
        mt.models.TwoTower(features, item="item_id") if kind == "retrieval" else mt.models.DeepFM(features)
    )
    trainer, parts = (
        trainer_of(tmp_path, model),
        [rows(0, 20), FAULTS["all-zero labels"](rows(20, 24)), rows(24, 70)],
    )
    states = [
        (trainer.fit_online(Played(model.features, *parts[:count]), drain=True), hold_of(tmp_path).is_on)[1]
        for count in (1, 2, 3)
    ]
    assert states == [False, True, False]


def test_the_figures_are_those_of_scikit_learn():
    batch = Batch.from_arrow(FEATURES, FEATURES.encode(rows(0, 4)))
    clicks, monitor = batch.labels[:, 0].numpy(), Monitor(Tasks(FEATURES), WorkerGroup())
    logits = torch.randn(4000, 1) + batch.labels - 1
    monitor.remember(monitor.tally([WorkerStep(1, {}, batch, logits)]))
    chances = logits[:, 0].sigmoid().numpy()
    wanted = {
        "auc": roc_auc_score(clicks, chances),
        "loss": log_loss(clicks, chances),
        "calibration": chances.mean() / clicks.mean(),
        "rate": clicks.mean(),
    }
    assert monitor.figures()["click"] == pytest.approx(wanted, abs=1e-3)


def test_the_trainer_answers_prometheus(tmp_path, caplog):
    caplog.set_level(logging.INFO, "monolith_torch")
    seen = {}

    def look(trainer):
        if trainer.step == 60:
            with connect(caplog.text.rpartition("Metrics are at ")[2].partition("/metrics")[0]) as client:
                seen.update(metrics_of(client))

    trainer = trainer_of(tmp_path, metrics_port=0, callbacks=[Each(look)]).fit(history())
    trainer.fit_online(played(FAULTS["a missing id"](rows(0, 45))), drain=True)
    own = {
        key: seen["monolith_train_" + key,]
        for key in ("held", "alarms_total", "data_broken", "examples_total", "lag_records")
    }
    assert own == {
        "held": 1,
        "alarms_total": 1,
        "data_broken": 1,
        "examples_total": 60_000,
        "lag_records": 5001,
    }
    assert (
        seen["monolith_train_missing_share", "item_id"] > 0.8
        and 0.5 < seen["monolith_train_auc", "click"] < 0.8
    )
    assert (
        rows(39, 40)["timestamp"][0].as_py()
        < seen["monolith_train_event_time_seconds",]
        < rows(40, 41)["timestamp"][0].as_py()
    )
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(mt.InputError, match="cannot be listened on"),
    ):
        trainer_of(None, metrics_port=taken.getsockname()[1]).fit(history())
