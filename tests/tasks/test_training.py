"""What models learn from each kind of label."""

import numpy as np
import pytest
import torch
from torch import nn

import monolith_torch as mt
from monolith_torch.features import Label, Statistic
from tests.models.own import MODELS, Towers
from tests.streaming.topics import send
from tests.tasks.logs import MIX, dataset, log, predictions, trained
from tests.training.runs import assert_same_weights, stopping_after

NUMBER = Label("y", kind="regression")
LINEAR = mt.models.LogisticRegression
STEADY = {"linear": {"lr": 0.1}, "dense": {"lr": 0.001}}  # so that a bias stands out from the steps' noise


class Heads(Towers):
    def __init__(self, features):
        super().__init__(features)
        self.top = nn.ModuleList(nn.Linear(8, task.width) for task in mt.tasks.Tasks(features))


@pytest.mark.parametrize("kind", [*MODELS, Heads])
def test_every_model_learns_a_mix_and_is_loaded_as_it_was(kind, tmp_path):
    train, test = dataset(log(7000), MIX).split_by_time(6 / 7)
    trainer = trained(train, kind, run_dir=tmp_path, optimizer={"dense": {"lr": 0.005}})
    figures = trainer.evaluate(test)
    assert figures["click"]["auc"] > 0.7 and figures["liked"]["auc"] > 0.88
    assert figures["watch"]["rmse"] < 7500 and figures["size"]["accuracy"] > 0.65
    expected = np.column_stack(list(predictions(trainer, test).values()))
    assert mt.load(tmp_path, model=kind).predict(test) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", [mt.models.DeepFM, Heads])
def test_neither_a_regression_nor_the_click_beside_it_depends_on_the_units(kind):
    def learned(center, scale):
        data = dataset(log(2000).assign(y=lambda frame: center + scale * frame.taste), ["click", NUMBER])
        predicted = predictions(trained(data, kind), data)
        return np.stack([predicted["click"], (predicted["y"].astype(float) - center) / scale])

    reference = learned(0, 1)
    assert np.corrcoef(reference[1], log(2000).taste)[0, 1] > 0.8
    for center, scale in [(3.6, 1.1), (4e4, 1e4), (5e6, 2e6), (1e5, 3), (0, 1e-5)]:
        assert learned(center, scale) == pytest.approx(reference, abs=0.08)


def test_an_unrelated_amount_in_millions_does_not_drown_a_click():
    frame = log(6000).assign(y=lambda frame: 1e6 * (np.sin(frame.user) + np.cos(frame.item)))
    alone, beside = (dataset(frame, labels).split_by_time(0.8) for labels in (["click"], ["click", NUMBER]))
    figures = trained(beside[0]).evaluate(beside[1])
    assert figures["click"]["auc"] > trained(alone[0]).evaluate(alone[1])["auc"] - 0.02
    assert figures["y"]["rmse"] < 0.5e6


@pytest.mark.parametrize("kind", [mt.models.DLRM, Heads])
def test_a_few_steps_reach_the_class_rates_and_the_mean(kind):
    frame = log(3000).assign(size=np.random.default_rng(0).choice(["S", "M", "L"], 3000, p=[0.9, 0.08, 0.02]))
    data = dataset(frame, MIX)
    predicted = predictions(trained(data, kind, batch_size=1000), data)
    rates = frame["size"].value_counts(normalize=True)[["S", "M", "L"]].to_numpy()
    assert predicted["size"].mean(axis=0) == pytest.approx(rates, rel=0.15)
    assert predicted["watch"].mean() == pytest.approx(frame.watch[frame.click].mean(), rel=0.02)


@pytest.mark.parametrize("kind", [mt.models.DeepFM, Heads])
def test_a_mix_resumes_exactly(kind, tmp_path):
    data = dataset(log(1000), MIX, weight="w")
    torch.manual_seed(0)
    model = kind(data.features)
    assert (
        mt.Trainer(model, batch_size=100, run_dir=tmp_path, stop=stopping_after(model, 3)).fit(data).stopped
    )
    assert_same_weights(trained(data, kind, run_dir=tmp_path, resume=True).model, trained(data, kind).model)


class OfNumbers(nn.Linear):
    def __init__(self, features):
        super().__init__(1, 1)

    def forward(self, batch):
        return super().forward(batch.numbers)


@pytest.mark.parametrize("loss", [None, nn.L1Loss()])
@pytest.mark.parametrize("kind", [Heads, OfNumbers, mt.models.DeepFM])
def test_a_second_trainer_goes_on_from_the_first(kind, loss):
    data = dataset(log(), [Label("watch", kind="regression")], numbers=["taste"])
    first = trained(data, kind, loss=loss, optimizer={"dense": {"lr": 0.05}})
    before = predictions(first, data)["watch"]
    second = mt.Trainer(first.model, loss=loss, optimizer={"rows": {"lr": 1e-3}}).fit(data.head(1000))
    assert before.std() > 5000
    assert np.abs(predictions(second, data)["watch"] - before).mean() < 2000


@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
def test_weights_count_as_repeats_in_any_unit(unit):
    frame = log().assign(user=0, item=0, w=lambda frame: unit * np.where(frame.taste > 0, 5, 1))
    data = dataset(frame, [MIX[1], Label("taste", kind="regression"), MIX[3]], weight="w")
    predicted = predictions(trained(data, LINEAR, optimizer=STEADY), data)
    means = np.average([frame.stars >= 4, frame.taste, frame["size"] == "L"], axis=1, weights=frame.w)
    assert [predicted["liked"][0], predicted["taste"][0], predicted["size"][0, 2]] == pytest.approx(
        means, rel=0.1
    )


def test_sampled_negatives_bias_no_label_of_a_mix():
    """Rows with a positive have the higher `taste`, so without the correction its mean would be 0.7."""
    frame = log(20_000).assign(user=0, item=0)
    frame.loc[::3, "stars"] = None
    data = dataset(frame, [MIX[1], Label("taste", kind="regression"), MIX[3]])
    sampled = data.sample_negatives(0.1)
    assert len(sampled) < 0.3 * len(data)
    predicted = predictions(trained(sampled, LINEAR, batch_size=500, optimizer=STEADY), data)
    assert predicted["liked"][0] == pytest.approx((frame.stars.dropna() >= 4).mean(), abs=0.03)
    assert predicted["taste"][0] == pytest.approx(0, abs=0.15)
    assert predicted["size"][0, 0] == pytest.approx((frame["size"] == "S").mean(), abs=0.04)
    with pytest.raises(mt.InputError, match="no binary label"):
        dataset(frame, [MIX[3]]).sample_negatives(0.5)


def test_a_label_with_the_weight_0_teaches_nothing():
    def clicks(y):
        data = dataset(log(500).assign(y=y), ["click", Label("y", kind="regression", weight=0)])
        return predictions(trained(data), data)["click"]

    assert (clicks(log(500).taste) == clicks(log(500).w)).all()


@pytest.mark.parametrize(
    ("label", "y", "message"),
    [
        (NUMBER, 2.5, "'y' is 2.5 in all 100 training examples, so"),
        (NUMBER, np.nan, "none of the 100 training examples has the label 'y'"),
        (Label("y", given="click"), log(100).click, r"'y' is 1 in all \d\d training examples that have it"),
        (Label("y", kind="multiclass", classes=["a", "b"]), "b", "'y' is 'b' in all 100"),
    ],
)
def test_a_label_without_two_values_is_refused(label, y, message):
    with pytest.raises(mt.InputError, match=message):
        trained(dataset(log(100).assign(y=y), ["click", label]))


@pytest.mark.parametrize("label", [Label("watch", kind="regression"), MIX[3]], ids=lambda label: label.kind)
def test_divergence_is_seen_in_every_kind(label):
    with pytest.raises(mt.InputError, match="diverged: its logits have grown"):
        trained(dataset(log(), [label]), optimizer={"rows": {"lr": 30}})


def test_a_late_outlier_leaves_the_predictions_in_their_range():
    frame = log(14_000).assign(y=lambda frame: frame.watch)
    frame.loc[12_500, "y"] = 1e12
    data = dataset(frame, [NUMBER])
    assert np.abs(predictions(trained(data, batch_size=500), data)["y"] - frame.watch).mean() < 8000


def test_a_label_that_begins_constant_and_then_grows_is_learned():
    frame = log(6000).assign(y=lambda frame: np.where(frame.index < 1000, 0, 1e6 * frame.taste))
    train, test = dataset(frame, [NUMBER]).split_by_time(0.9)
    assert trained(train).evaluate(test)["rmse"] < 0.55e6


def test_rates_and_means_leave_out_rows_that_lack_the_label():
    columns = {
        "user": [1] * 6,
        "item": [1] * 6,
        "a": [1, 1, 0, None, None, None],
        "y": [None, 10, 30, None, 20, None],
    }
    statistics = [
        Statistic("rate", key="user", of="a", smoothing=0, boundaries=[0.6, 0.7]),
        Statistic("mean", key="user", of="y", smoothing=5, boundaries=[19.9, 20.1]),
    ]
    data = dataset(columns, [Label("a"), NUMBER], statistics=statistics)
    buckets = trained(data).model.past(next(data.batches(1))).buckets
    assert {name: bags.ids.tolist() for name, bags in buckets.items()} == {"rate": [1], "mean": [1]}


def test_a_topic_teaches_what_a_frame_does(new_topic):
    frame = log(1500)
    data, url = dataset(frame, MIX, weight="w"), new_topic(partitions=1)
    # A record leaves out what it does not have.
    send(
        url,
        [{k: v for k, v in row.items() if k != "watch" or row["click"]} for row in frame.to_dict("records")],
    )
    torch.manual_seed(0)
    online = mt.Trainer(mt.models.DeepFM(data.features), batch_size=100).fit_online(url, drain=True)
    figures, expected = online.evaluate(data), trained(data).evaluate(data)
    for label, metric in [("liked", "auc"), ("watch", "rmse"), ("size", "logloss")]:
        assert figures[label][metric] == pytest.approx(expected[label][metric], rel=0.1)
