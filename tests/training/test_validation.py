import shutil

import pytest
from sklearn.metrics import log_loss, roc_auc_score

import monolith_torch as mt
from monolith_torch.callbacks import Callback, LRScheduler
from monolith_torch.serving.predictor import Predictor
from monolith_torch.training.callbacks.validation import Monitored
from tests.cli.commands import train as train_command
from tests.training.runs import assert_same_weights, deepfm, stream, trainer_of

# At these rates 800 rows are soon learned by heart.
HASTY = {"rows": {"lr": 0.1}, "dense": {"lr": 0.01}}
STEPS_AN_EPOCH = 8


@pytest.fixture(scope="module")
def parts():
    return stream(1600).split_randomly(0.5)


def hasty(train, **options):
    return trainer_of(deepfm(train, min_count=2), optimizer=HASTY, **options)


def losses(trainer, data="validation"):
    return trainer.learning_curve.to_frame().query("data == @data")["logloss"].tolist()


class Crash(Callback):
    def __init__(self, step=None, epoch=None):
        self.step, self.epoch = step, epoch

    def on_step(self, trainer, step):
        if step.number == self.step:
            raise MemoryError

    def on_epoch_end(self, trainer, epoch):
        if epoch.number == self.epoch:
            raise MemoryError


@pytest.mark.parametrize("has_folder", [False, True])
def test_training_ends_with_the_best_epochs_model(parts, tmp_path, has_folder):
    train, valid = parts
    options = {"run_dir": tmp_path, "snapshot_every": 2, "sync_every": 4} if has_folder else {}
    trainer = hasty(train, **options).fit(train, 30, validation=valid, patience=3)
    curve = losses(trainer)
    best = curve.index(min(curve)) + 1
    assert len(curve) == best + 3 < 30 and trainer.step == len(curve) * STEPS_AN_EPOCH
    assert (trainer.metrics["epoch"], trainer.stopped) == (best, False)
    assert trainer.metrics["validation"] == trainer.evaluate(valid)
    plain = hasty(train).fit(train, best)
    assert_same_weights(trainer.model, plain.model)
    if has_folder:
        expected = mt.load(tmp_path).predict(valid)
        assert log_loss(valid.to_frame()["click"], expected) == pytest.approx(min(curve), abs=1e-5)
        with mt.load(tmp_path, follow=True) as replica:
            assert replica.predict(valid) == pytest.approx(expected)
        assert {"learning_curve.csv", "learning_curve.png"} <= {path.name for path in tmp_path.iterdir()}
    else:
        trainer.learning_curve.save(tmp_path)
        assert {path.name for path in tmp_path.iterdir()} == {"learning_curve.csv", "learning_curve.png"}
    # The optimizers have gone back too.
    assert_same_weights(trainer.fit(valid).model, plain.fit(valid).model)
    assert trainer.learning_curve is None and "validation" not in trainer.metrics


def test_without_patience_every_epoch_is_made_and_the_last_model_stays(parts):
    train, valid = parts
    trainer = hasty(train).fit(train, 6, validation=valid)
    assert losses(trainer)[-1] > min(losses(trainer)) and losses(trainer, "train")[-1] < losses(trainer)[-1]
    assert_same_weights(trainer.model, hasty(train).fit(train, 6).model)
    assert len(trainer.learning_curve.plot(metric="logloss").lines) == 3


def test_the_best_model_is_kept_when_the_epochs_run_out_before_the_patience(parts):
    train, valid = parts
    trainer = hasty(train).fit(train, 6, validation=valid, patience=50, monitor="auc")
    aucs = trainer.learning_curve.to_frame().query("data == 'validation'")["auc"].tolist()
    assert len(aucs) == 6 and trainer.metrics["epoch"] == aucs.index(max(aucs)) + 1 < 6
    predictions = Predictor(trainer.model, trainer.features, "files").predict(valid)
    assert roc_auc_score(valid.to_frame()["click"], predictions) == pytest.approx(max(aucs), abs=1e-4)


def test_a_run_that_is_killed_again_and_again_ends_as_one_that_was_not(parts, tmp_path):
    train, valid = parts

    def program(folder, crash):
        callbacks = [LRScheduler("ReduceLROnPlateau", patience=1, factor=0.5), crash]
        trainer = hasty(train, run_dir=tmp_path / folder, resume=True, snapshot_every=4, callbacks=callbacks)
        return trainer.fit(train, 30, validation=valid, patience=4)

    whole = program("whole", Crash())
    epochs = len(losses(whole))
    for epoch in range(1, epochs + 1):
        for crash in (Crash(step=epoch * STEPS_AN_EPOCH - 2), Crash(epoch=epoch)):
            with pytest.raises(MemoryError):
                program("killed", crash)
    for _ in range(2):  # the second finds nothing left to do
        resumed = program("killed", Crash())
        assert (losses(resumed), resumed.step) == (losses(whole), whole.step)
        assert_same_weights(resumed.model, whole.model)
        assert resumed.optimizer.param_groups[0]["lr"] == whole.optimizer.param_groups[0]["lr"] < 0.1
    assert_same_weights(mt.load(tmp_path / "killed").model, whole.model)


def test_a_stop_during_validation_leaves_that_epoch_to_the_resumed_run(parts, tmp_path):
    train, valid = parts
    trainer = hasty(train, run_dir=tmp_path / "a")
    trainer.model.register_forward_pre_hook(
        lambda model, _: trainer.stop.set() if not model.training and trainer.step > 20 else None
    )
    assert trainer.fit(train, 30, validation=valid, patience=2).stopped and len(losses(trainer)) == 2
    shutil.move(tmp_path / "a", tmp_path / "b")
    resumed = hasty(train, run_dir=tmp_path / "b", resume=True).fit(train, 30, validation=valid, patience=2)
    whole = hasty(train).fit(train, 30, validation=valid, patience=2)
    assert losses(resumed) == losses(whole)
    assert_same_weights(resumed.model, whole.model)


def test_more_epochs_that_do_no_better_leave_the_best_model(parts, tmp_path):
    train, valid = parts
    first = hasty(train, run_dir=tmp_path).fit(train, 10, validation=valid, patience=2)
    second = hasty(train, run_dir=tmp_path, resume=True).fit(train, 20, validation=valid, patience=2)
    assert second.step == first.step + STEPS_AN_EPOCH
    assert_same_weights(second.model, first.model)


def test_every_label_counts_whatever_its_scale():
    directions = {"click": {"auc": True, "logloss": False, "calibration": None}, "watch": {"rmse": False}}

    def monitored(monitor, logloss, rmse):
        figures = {"click": {"auc": 1 - logloss, "logloss": logloss}, "watch": {"rmse": rmse}}
        return Monitored.named(monitor, directions).of(figures)

    assert monitored(None, 0.4, 1010) < monitored(None, 0.5, 1000)
    assert monitored("watch/rmse", 0.4, 1010) > monitored("watch/rmse", 0.5, 1000)
    assert monitored("auc", 0.4, 1010) < monitored("auc", 0.5, 1000)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"patience": 2}, "patience needs validation"),
        ({"validation": True, "patience": 0}, "at least 1"),
        ({"validation": True, "monitor": "calibration"}, "must be one of auc, logloss"),
        ({"validation": 0.1}, "expected a data set"),
    ],
)
def test_bad_settings_are_refused_before_any_step(parts, options, words):
    train, valid = parts
    trainer = hasty(train)
    with pytest.raises(mt.InputError, match=words):
        trainer.fit(train, 2, **{key: valid if value is True else value for key, value in options.items()})
    assert trainer.step == 0


def write_log(path, rows):
    stream(3000).to_frame().iloc[rows].to_csv(path, index=False)
    return path


COMMAND = "data.labels=[click]", "data.ids=[user_id,item_id]", "optimizer.rows.lr=0.3", "batch_size=100"
EARLY = "schedule.epochs=20", "schedule.patience=2"


def test_the_command_holds_out_a_share_and_trains_on_it_the_next_day(tmp_path):
    def day(rows):
        path = write_log(tmp_path / f"{rows.start}.csv", rows)
        shares = "schedule.validation=0.1", "schedule.holdout=0.1"
        return train_command(tmp_path / "run", *COMMAND, *EARLY, *shares, f"data.path={path}", "resume=true")

    first = day(slice(0, 1000))
    assert first["examples"] == 800 * (first["epoch"] + 2) and first["test"] != first["validation"]
    again = day(slice(0, 1000))
    assert [again[key] for key in ("examples", "test", "validation")] == [
        first[key] for key in ("examples", "test", "validation")
    ]
    second = day(slice(1000, 2000))
    owed = second["examples"] - first["examples"] - 800 * (second["epoch"] + 2)
    assert owed % 200 == 0 and 3 * 200 <= owed < 20 * 200


def test_the_command_validates_on_a_file_in_a_cluster(tmp_path):
    train, valid = (write_log(tmp_path / f"{n}.csv", slice(1000 * n, 1000 * n + 1000)) for n in (0, 1))
    cluster = "cluster=local", "cluster.servers=2", "cluster.workers=2"
    paths = f"data.path={train}", f"schedule.validation={valid}", "schedule.holdout=0"
    metrics = train_command(tmp_path / "run", *COMMAND, *EARLY, *paths, *cluster)
    assert metrics["examples"] == 1000 * (metrics["epoch"] + 2)
    labels = mt.data.files(valid, labels=["click"], ids=["user_id"]).to_frame()["click"]
    rows = mt.data.files(valid, labels=["click"], ids=["user_id", "item_id"])
    saved = log_loss(labels, mt.load(tmp_path / "run").predict(rows))
    assert saved == pytest.approx(metrics["validation"]["logloss"], abs=1e-5)
