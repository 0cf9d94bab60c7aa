import pytest
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

import monolith_torch as mt
from tests.training.runs import assert_same_weights, deepfm, stopping_after, stream, trainer_of

FORGETFUL = {"min_count": 2, "admit_probability": 0.8, "expire_after": "3d", "max_rows": 120}


def epochs(trainer):
    train, _ = stream().split_randomly(0.5)
    trainer.fit(train, epochs=2)


def replay(trainer):
    history, rest = stream().split_by_time(0.5)
    if not trainer.fit(history).stopped:
        trainer.replay(rest, slices=5)


def with_dropout(**table):
    model = deepfm(stream(), **table)
    model.deep.insert(0, nn.Dropout(0.2))
    return model


@pytest.mark.parametrize("stops", [[1], [20], [7, 20], [39]])
@pytest.mark.parametrize(("program", "table"), [(epochs, {}), (replay, FORGETFUL)])
def test_a_stopped_run_ends_as_one_that_was_not(tmp_path, program, table, stops):
    whole = trainer_of(with_dropout(**table))
    program(whole)
    for steps in [*stops, None]:
        model = with_dropout(**table)
        stop = steps and stopping_after(model, steps)
        trainer = trainer_of(model, run_dir=tmp_path, resume=True, snapshot_every=3, stop=stop)
        program(trainer)
        assert trainer.stopped == (steps is not None)
    assert_same_weights(model, whole.model)
    assert trainer.metrics["examples"] == 4000
    assert trainer.metrics.get("online") == whole.metrics.get("online")


def test_a_crash_costs_only_the_steps_since_the_last_snapshot(tmp_path):
    data = stream()
    model = deepfm(data, **FORGETFUL)
    crash = stopping_after(model, 25)
    model.register_forward_hook(lambda *_: 1 / 0 if crash.is_set() else None)
    with pytest.raises(ZeroDivisionError):
        trainer_of(model, run_dir=tmp_path, snapshot_every=10).fit(data)
    resumed = trainer_of(deepfm(data, **FORGETFUL), run_dir=tmp_path, resume=True)
    assert 1000 <= resumed.metrics["examples"] <= 2400
    assert_same_weights(resumed.fit(data).model, trainer_of(deepfm(data, **FORGETFUL)).fit(data).model)


def test_a_finished_run_goes_on_with_more_epochs_or_new_data(tmp_path):
    first, second = stream().split_by_time(0.5)
    trainer_of(deepfm(first), run_dir=tmp_path).fit(first)
    resumed = trainer_of(deepfm(first), run_dir=tmp_path, resume=True).fit(first, epochs=2).fit(second)
    assert_same_weights(resumed.model, trainer_of(deepfm(first)).fit(first, epochs=2).fit(second).model)


def test_other_data_in_the_middle_of_a_pass_needs_resume_model(tmp_path):
    model = deepfm(stream())
    trainer_of(model, run_dir=tmp_path, stop=stopping_after(model, 5)).fit(stream())
    with pytest.raises(mt.InputError, match="resume=model"):
        trainer_of(deepfm(stream()), run_dir=tmp_path, resume=True).fit(stream(300))
    resumed = trainer_of(deepfm(stream()), run_dir=tmp_path, resume="model").fit(stream(300))
    assert resumed.metrics["examples"] == 900


def test_another_model_is_refused(tmp_path):
    data = stream(100)
    trainer_of(deepfm(data), run_dir=tmp_path).fit(data)
    with pytest.raises(mt.InputError, match="belong to another model"):
        trainer_of(mt.models.DCNv2(data.features), run_dir=tmp_path, resume=True)


def test_a_used_folder_is_overwritten_only_on_request(tmp_path):
    data = stream(300)
    trainer_of(deepfm(data), run_dir=tmp_path).fit(data)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(mt.InputError, match="holds a run already"):
        trainer_of(deepfm(data), run_dir=tmp_path)
    with pytest.raises(mt.InputError, match="holds a run already"):
        trainer_of(deepfm(data)).save(tmp_path)
    trainer = trainer_of(deepfm(data), run_dir=tmp_path, overwrite=True).fit(stream(100))
    assert_same_weights(mt.load(tmp_path).model, trainer.model)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_second_trainer_is_kept_out_of_a_folder(tmp_path):
    data = stream(100)
    model = deepfm(data)
    model.register_forward_hook(lambda *_: trainer_of(deepfm(data), run_dir=tmp_path, resume=True).fit(data))
    with pytest.raises(mt.InputError, match="another trainer is writing"):
        trainer_of(model, run_dir=tmp_path).fit(data)


def test_a_scheduler_on_the_trainers_optimizer_still_acts_after_a_resume(tmp_path):
    data = stream(400)
    trainer_of(deepfm(data), run_dir=tmp_path).fit(data)
    resumed = trainer_of(deepfm(data), run_dir=tmp_path, resume=True)
    before = [parameter.tolist() for parameter in mt.dense_parameters(resumed.model)]
    LambdaLR(resumed.optimizer, lambda _: 0.0)
    assert resumed.fit(data, epochs=2).metrics["examples"] == 800
    assert [parameter.tolist() for parameter in mt.dense_parameters(resumed.model)] == before
