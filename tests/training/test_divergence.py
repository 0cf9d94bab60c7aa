import pandas as pd
import pytest
import torch
from torch import nn

import monolith_torch as mt
from tests.cli.commands import train
from tests.models.own import MODELS, Dot
from tests.training.runs import assert_same_weights, deepfm, stream, trainer_of


def test_the_command_fails_and_saves_nothing(tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        train(tmp_path, "data=synthetic", "data.rows=5000", "optimizer.rows.lr=1e6")
    assert "too high (optimizer.rows.lr" in capsys.readouterr().err
    with pytest.raises(mt.InputError, match="snapshot"):
        mt.load(tmp_path)


@pytest.mark.parametrize(("rows", "snapshot_every"), [(100, None), (1000, 1)], ids=["last step", "earlier"])
@pytest.mark.parametrize("kind", MODELS)
def test_the_last_sound_snapshot_and_delta_stay_the_newest(kind, rows, snapshot_every, tmp_path):
    first, second = stream(2000).slices(2)
    options = {"run_dir": tmp_path, "snapshot_every": snapshot_every, "sync_every": 1}
    sound = trainer_of(kind(first.features), **options).fit(first).model
    expected = mt.load(tmp_path).predict(second)
    too_high = {"rows": {"lr": 1e6}, "linear": {"lr": 1e6}}
    trainer = trainer_of(kind(first.features), resume=True, optimizer=too_high, **options)
    with pytest.raises(mt.InputError, match="diverged"):
        trainer.fit(second.head(rows))
    with pytest.raises(mt.InputError, match="diverged"):
        trainer.save()
    assert_same_weights(mt.load(tmp_path).model, sound)
    with mt.load(tmp_path, follow=True) as follower:
        assert follower.predict(second) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("part", "lr"), [("rows", 10), ("dense", 1e3), ("dense", 1e30)])
def test_other_rates_that_are_far_too_high(part, lr):
    with pytest.raises(mt.InputError, match="diverged"):
        trainer_of(deepfm(stream()), optimizer={part: {"lr": lr}}).fit(stream())


def pairs(**columns):
    frame = pd.DataFrame({"user": [1, 2] * 500, "item": 3, "y": [0, 1] * 500, **columns})
    return mt.data.frame(frame, ids=["user", "item"], numbers=list(columns), labels=["y"])


def test_a_gradient_that_is_not_finite_reaches_no_row():
    class Rooted(Dot):
        def forward(self, batch):
            return (0 * super().forward(batch)).sqrt()

    model = Rooted(pairs().features)
    with pytest.raises(mt.InputError, match="diverged: the gradient of id"):
        trainer_of(model).fit(pairs())
    assert len(model.tables["user"]) == 0


def test_a_model_that_is_sure_and_right_has_not_diverged():
    model = mt.models.LogisticRegression(pairs().features)
    trainer_of(model, optimizer={"linear": {"name": "sgd", "lr": 400}}).fit(pairs(), epochs=3)
    assert model.eval()(next(iter(pairs().batches(2)))).abs().max() > 50


@pytest.mark.parametrize("prices", [[1e3] * 1000, [1.0] * 990 + [1e9, 1.0] * 5], ids=["always", "at times"])
def test_raw_numbers_may_give_wild_logits(prices):
    class Raw(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(1))

        def forward(self, batch):
            return batch.numbers * self.weight

    assert trainer_of(Raw(), batch_size=200).fit(pairs(price=prices)).metrics["examples"] == 1000
