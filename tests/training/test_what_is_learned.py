"""Nothing is learned from rows that are only scored, and a label of one class is refused."""

import numpy as np
import pytest
from torch import nn

import monolith_torch as mt
from monolith_torch.data import blocks
from monolith_torch.features import QuantileBuckets
from tests.cli.commands import train
from tests.training.runs import trainer_of

PRICES = {"price": np.arange(1000), "click": np.arange(1000) % 2}


def banded():
    return mt.data.frame(PRICES, ids=[QuantileBuckets("band", "price", count=2)], labels=["click"])


def linear(data, **options):
    return trainer_of(mt.models.LogisticRegression(data.features), **options)


def test_quantiles_come_from_the_training_rows_when_evaluate_comes_first():
    first, test = banded().split_by_time(0.5)
    trainer = linear(first)
    assert trainer.evaluate(test)["auc"] == 0.5
    assert trainer.fit(first).features.ids[0].boundaries == (250,)


def test_a_model_without_features_does_not_keep_those_of_the_test_rows():
    first, test = banded().split_by_time(0.5)
    model = mt.models.LogisticRegression(first.features)
    trainer = trainer_of(nn.Sequential(model))
    trainer.evaluate(test.fitted())
    assert trainer.fit(first).features.ids[0].boundaries == (250,)


def test_a_replay_with_no_history_takes_quantiles_from_its_first_slice_alone():
    trainer = linear(banded())
    trainer.replay(banded(), slices=4)
    assert trainer.features.ids[0].boundaries == (125,)


def labelled(**labels):
    return mt.data.frame({"user": np.arange(400) % 9, **labels}, ids=["user"], labels=list(labels))


@pytest.mark.parametrize("value", [0, 1])
@pytest.mark.parametrize("call", ["fit", "replay"])
def test_a_label_of_one_class_is_refused_and_replaces_nothing(tmp_path, value, call):
    good, bad = (
        labelled(click=np.arange(400) % 2),
        labelled(click=np.arange(400) % 2, buy=np.full(400, value)),
    )
    linear(good, run_dir=tmp_path).fit(good)
    with pytest.raises(mt.InputError, match=f"'buy' is {value} in all 400 training examples"):
        getattr(linear(bad, run_dir=tmp_path, overwrite=True), call)(bad)
    assert mt.load(tmp_path).features.labels == ("click",)


def test_positives_in_the_holdout_alone_are_not_enough(tmp_path, capsys):
    (tmp_path / "log.csv").write_text("user,click\n" + "a,0\n" * 9 + "b,1\n")
    with pytest.raises(SystemExit):
        train(tmp_path / "run", f"data.path={tmp_path}/log.csv", "data.ids=[user]", "data.labels=[click]")
    assert "'click' is 0 in all 8 training examples" in capsys.readouterr().err
    assert not list(tmp_path.glob("run/*/*"))


@pytest.mark.slow
def test_one_late_positive_is_enough_and_then_any_stretch_of_one_class_trains(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 50)
    rare = labelled(click=np.arange(400) == 399)
    linear(rare, run_dir=tmp_path).replay(rare, slices=4)
    later = mt.data.frame({"user": np.arange(50) + 9, "click": np.zeros(50)}, features=rare.features)
    assert linear(later, run_dir=tmp_path, resume=True).fit(later).metrics["examples"] == 450
