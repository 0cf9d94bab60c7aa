import math

import pytest
import torch

import monolith_torch as mt
from monolith_torch.callbacks import Callback, LRScheduler
from tests.cli.commands import train
from tests.training.runs import assert_same_weights, deepfm, stopping_after, stream, trainer_of


class Recorder(Callback):
    """Its state is what the run has been through, and `calls` what this process has."""

    def __init__(self):
        self.events, self.calls, self.figures, self.rates = [], [], {}, []

    def on_start(self, trainer, stage):
        self.calls.append(stage.name)

    def on_epoch_start(self, trainer, epoch):
        self.events.append(f"start {epoch.number}")

    def on_step(self, trainer, step):
        assert step.outputs.shape == (step.examples, 1) == step.batch.labels.shape
        self.events.append(step.number)
        self.rates.append([group["lr"] for group in trainer.optimizer.param_groups])

    def on_epoch_end(self, trainer, epoch):
        self.events.append(f"end {epoch.number}")

    def on_metrics(self, trainer, figures):
        self.figures |= figures

    def on_end(self, trainer):
        self.calls.append("end")

    def teardown(self, trainer):
        self.calls.append("teardown")

    def state_dict(self):
        return {"events": self.events}

    def load_state_dict(self, state):
        self.events = state["events"]


def test_hooks_come_in_order():
    data, later = stream(400).split_by_time(0.5)
    trainer = trainer_of(deepfm(data), callbacks=[recorder := Recorder()])
    trainer.fit(data, 2, validation=later).replay(later, 2)
    test = trainer.evaluate(later)
    assert recorder.events == ["start 1", 1, 2, "end 1", "start 2", 3, 4, "end 2", 5, 6]
    assert recorder.calls == ["batch", "end", "teardown", "replay", "end", "teardown"]
    assert {"train/logloss", "validation/auc", "online/frozen_auc"} <= recorder.figures.keys()
    assert recorder.figures["test/auc"] == test["auc"]


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 7])
def test_a_resumed_run_calls_each_hook_once(tmp_path, steps):
    data = stream(300)

    def program(folder, steps):
        model, recorders = deepfm(data), [Recorder(), Recorder()]
        options = {"run_dir": tmp_path / folder, "resume": True, "stop": stopping_after(model, steps)}
        trainer = trainer_of(model, callbacks=recorders, **options)
        trainer.fit(data, 2).stopped or trainer.fit(data, 1)
        return [each.events for each in recorders]

    whole = program("whole", -1)
    assert program("stopped", steps) != whole
    assert program("stopped", -1) == whole


def test_a_callback_may_score_save_and_end_the_fit(tmp_path):
    data, scores = stream(300), []

    class Own(Callback):
        def on_step(self, trainer, step):
            scores.append(trainer.evaluate(data)["logloss"])
            trainer.save()

        def on_epoch_end(self, trainer, epoch):
            trainer.save(tmp_path / f"epoch-{epoch.number}")
            epoch.is_last = epoch.number == 2

    trainer = trainer_of(deepfm(data), run_dir=tmp_path / "run", callbacks=[Own()]).fit(data, 9)
    assert len(scores) == 6 and "test" not in trainer.metrics and not trainer.stopped
    assert_same_weights(trainer.model, trainer_of(deepfm(data)).fit(data, 2).model)
    assert_same_weights(mt.load(tmp_path / "epoch-1").model, trainer_of(deepfm(data)).fit(data).model)


def test_state_that_cannot_be_saved_is_refused_before_the_first_step(tmp_path):
    data, recorder = stream(300), Recorder()
    recorder.events = [object()]
    trainer = trainer_of(deepfm(data), run_dir=tmp_path, callbacks=[recorder])
    with pytest.raises(mt.InputError, match=r"Recorder 1\.events\.0 is a object"):
        trainer.fit(data)
    assert trainer.step == 0 and recorder.calls == ["teardown"]
    with pytest.raises(mt.InputError, match="instances of"):
        trainer_of(deepfm(data), callbacks=[Recorder])


def test_a_schedule_moves_all_rates_and_resumes(tmp_path):
    data, rates = stream(500), []

    def program(steps, **options):
        torch.manual_seed(0)
        model, recorder = mt.models.WideAndDeep(data.features), Recorder()
        callbacks = [recorder, LRScheduler("CosineAnnealingLR", every="step", T_max=8)]
        trainer_of(model, callbacks=callbacks, stop=stopping_after(model, steps), **options).fit(data, 2)
        rates.extend(recorder.rates)
        return model

    program(3, run_dir=tmp_path)
    resumed = program(-1, run_dir=tmp_path, resume=True)
    for step, each in enumerate(rates[:9]):  # FTRL's comes down to 0 too
        factor = (1 + math.cos(math.pi * step / 8)) / 2
        assert each == pytest.approx([factor * first for first in rates[0]])
    assert_same_weights(resumed, program(-1))


def test_the_command_builds_callbacks(tmp_path):
    halt = "{_target_: monolith_torch.callbacks.LRScheduler, scheduler: ExponentialLR, gamma: 0}"
    small = "data=synthetic", "data.rows=2000", "optimizer.dense.lr=0.01"
    once = train(tmp_path / "once", *small)["test"]
    thrice = train(tmp_path / "thrice", *small, "schedule.epochs=3", f"callbacks=[{halt}]")["test"]
    assert thrice["auc"] == pytest.approx(once["auc"], abs=2e-3)
    assert train(tmp_path / "on", *small, "schedule.epochs=3")["test"]["auc"] != pytest.approx(
        once["auc"], abs=2e-3
    )


@pytest.mark.parametrize(
    ("scheduler", "arguments", "words"),
    [
        ("Cosine", {}, "there are .*CosineAnnealingLR"),
        ("StepLR", {}, "step_size"),
        ("StepLR", {"every": 5}, "epoch or step"),
        ("ReduceLROnPlateau", {}, "needs validation"),
    ],
)
def test_a_bad_schedule_is_named(scheduler, arguments, words):
    data = stream(200)
    with pytest.raises(mt.InputError, match=words):
        trainer_of(deepfm(data), callbacks=[LRScheduler(scheduler, **arguments)]).fit(data)
