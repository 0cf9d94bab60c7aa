"""Every metric against scikit-learn, over examples that are weighted, masked, and dealt out to workers."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, softmax
from sklearn import metrics as sk

import monolith_torch as mt
from monolith_torch.features import Label
from monolith_torch.features.pipeline import NO_GROUP
from monolith_torch.metrics import Auc, AveragePrecision, GroupedAuc, Scored
from monolith_torch.tasks import Tasks
from monolith_torch.tasks.evaluation import Evaluation

LABELS = [
    Label("click"),
    Label("time", kind="regression"),
    Label("size", kind="multiclass", classes=[1, 2, 3]),
]
EXTRAS = ["pr_auc", "accuracy", "rmse", "mae", "calibration", "r2"]


def tasks_of(labels, group="user"):
    return Tasks(mt.Features(["user"], labels=labels, weight="w", group=group))


def batch_of(targets, weights, groups, rates=None):
    def floats(values):
        return torch.tensor(values, dtype=torch.float32)

    rates = np.ones(len(targets)) if rates is None else rates
    numbers, groups = torch.zeros(len(targets), 0), torch.tensor(groups)
    return mt.Batch({}, numbers, floats(targets), floats(rates), weights=floats(weights), groups=groups)


def gauc_of(truth, scores, weights, groups):
    rows = pd.DataFrame({"y": truth, "s": scores, "w": weights}).groupby(groups)
    both = [each for _, each in rows if each.y.nunique() == 2]
    aucs = [sk.roc_auc_score(each.y, each.s, sample_weight=each.w) for each in both]
    return np.average(aucs, weights=[each.w.sum() for each in both])


@pytest.mark.parametrize("decimals", [0, 6])
def test_all_match_scikit_learn(decimals):
    random, rows = np.random.default_rng(0), 6000
    outputs = random.normal(size=(rows, 5)).round(decimals).astype(np.float32)
    outputs[:, 1] += 10_000
    exact = outputs.astype(float)
    sizes = (exact[:, 2:] + random.gumbel(size=(rows, 3))).argmax(axis=1)
    times = (exact[:, 1] + random.normal(size=rows)).astype(np.float32)
    targets = np.stack([random.random(rows) < expit(exact[:, 0] - 1), times, sizes], axis=1).astype(float)
    targets[random.random(targets.shape) < 0.2] = np.nan
    weights, groups = random.choice([0, 0.5, 10], rows), random.zipf(1.3, rows) % 100
    groups[groups == 2] = NO_GROUP
    parts = [Evaluation(tasks_of(LABELS), EXTRAS) for _ in range(3)]  # the last gets nothing
    for number, own in enumerate(np.array_split(np.arange(rows), 70)):
        parts[number % 2].add(torch.tensor(outputs[own]), batch_of(targets[own], weights[own], groups[own]))
        if number % 9 == 0:
            Evaluation.merged(parts).compute()  # as an online pass does, which then goes on
    whole = Evaluation.merged(pickle.loads(pickle.dumps(parts[::-1])))
    assert whole.examples == rows

    def known(place, predictions):
        has = ~np.isnan(targets[:, place]) & (weights > 0)
        return targets[has, place], predictions[has], {"sample_weight": weights[has]}, groups[has]

    y, p, w, g = known(0, expit(exact[:, 0]))
    rate, has = np.average(y, weights=w["sample_weight"]), g != NO_GROUP
    click = {
        "auc": sk.roc_auc_score(y, p, **w),
        "logloss": sk.log_loss(y, p, **w),
        "ne": sk.log_loss(y, p, **w) / sk.log_loss(y, np.full(len(y), rate), **w),
        "calibration": np.average(p, weights=w["sample_weight"]) / rate,
        "gauc": gauc_of(y[has], p[has], w["sample_weight"][has], g[has]),
        "pr_auc": sk.average_precision_score(y, p, **w),
        "accuracy": sk.accuracy_score(y, p > 0.5, **w),
        "rmse": sk.brier_score_loss(y, p, **w) ** 0.5,
        "mae": sk.mean_absolute_error(y, p, **w),
    }
    y, p, w, _ = known(1, exact[:, 1])
    time = {
        "rmse": sk.root_mean_squared_error(y, p, **w),
        "mae": sk.mean_absolute_error(y, p, **w),
        "calibration": p @ w["sample_weight"] / (y @ w["sample_weight"]),
        "r2": sk.r2_score(y, p, **w),
    }
    y, p, w, _ = known(2, softmax(exact[:, 2:], axis=1))
    size = {"accuracy": sk.accuracy_score(y, p.argmax(axis=1), **w), "logloss": sk.log_loss(y, p, **w)}
    for label, expected in {"click": click, "time": time, "size": size}.items():
        assert whole.compute()[label] == pytest.approx(expected, abs=1e-9)
        assert list(whole.compute()[label]) == list(expected)


def test_a_sampled_negative_counts_for_those_that_it_stands_for():
    outputs, clicks = torch.tensor([[2.0], [1.0], [-1.0], [0.5]]), np.array([[0.0], [1], [0], [1]])
    sampled, whole = (Evaluation(tasks_of(["click"])) for _ in range(2))
    sampled.add(outputs, batch_of(clicks, [1, 1, 2, 1], [7] * 4, np.array([0.25, 0.25, 0.5, 0.5])))
    rows = [0] * 4 + [1] + [2] * 4 + [3]
    whole.add(outputs[rows], batch_of(clicks[rows], [1] * 10, [7] * 10))
    assert sampled.result() == pytest.approx(whole.result()) and None not in whole.result().values()


def test_a_figure_that_does_not_exist_is_none():
    evaluation = Evaluation(tasks_of(LABELS), EXTRAS)
    assert {value for figures in evaluation.compute().values() for value in figures.values()} == {None}
    evaluation.add(torch.zeros(3, 5), batch_of([[0, 0.1, np.nan]] * 3, [1, 0.3, 7], [1, 1, 2]))
    absent = {label: [n for n in each if each[n] is None] for label, each in evaluation.compute().items()}
    assert absent == {
        "click": ["auc", "ne", "calibration", "gauc", "pr_auc"],
        "time": ["r2"],
        "size": ["accuracy", "logloss"],
    }
    evaluation.add(torch.full((1, 5), torch.nan), batch_of([[1, 1, 1]], [1], [1]))
    figures = evaluation.compute()
    assert [figures["click"][name] for name in ("auc", "gauc", "logloss")] == [None] * 3


def fed(kind, limit, logits, clicks, groups=None, parts=12):
    """A metric that may keep `limit` bins, merged from two that each stayed within that."""
    copies = [kind(), kind()]
    scored = Scored(logits, expit(logits), clicks.astype(float), np.ones(len(logits)), groups)
    for number, rows in enumerate(np.array_split(np.arange(len(logits)), parts)):
        copies[number % 2].most_bins = limit
        copies[number % 2].update(scored[rows])
        assert len(copies[number % 2].histogram) <= limit
    copies[0].merge(copies[1])
    assert len(pickle.dumps(copies[0])) < 28 * limit + 1000
    return copies[0].compute()


def test_past_its_bins_auc_stays_close_with_rare_positives_and_a_common_tie():
    random, rows = np.random.default_rng(0), 200_000
    logits = np.where(random.random(rows) < 0.3, -5.0, random.normal(-6, 1.5, rows)).astype(np.float32)
    clicks = random.random(rows) < expit(logits + np.linspace(-1, 1, rows))
    assert fed(Auc, 4096, logits, clicks) == pytest.approx(sk.roc_auc_score(clicks, logits), abs=2e-5)
    expected = sk.average_precision_score(clicks, logits)
    assert fed(AveragePrecision, 4096, logits, clicks) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("users", "guests", "tolerance"), [(5, 0, 2e-4), (20_000, 0, 0.01), (20_000, 0.4, 0.01)]
)
def test_past_its_bins_gauc_stays_close_with_few_groups_many_or_one_that_outweighs_them(
    users, guests, tolerance
):
    random, rows = np.random.default_rng(0), 300_000
    groups = np.where(random.random(rows) < guests, -1, random.integers(users, size=rows))
    logits = random.normal(size=rows).astype(np.float32)
    clicks = random.random(rows) < expit(np.where(groups < 0, 0, 2 * logits))
    exact = fed(GroupedAuc, rows, logits, clicks, groups, parts=2)
    bounded = fed(GroupedAuc, 32_768, logits, clicks, groups)
    assert bounded == pytest.approx(exact, abs=tolerance) and bounded != exact


def test_running_figures_are_few():
    names = [list(each) for each in Evaluation.running(tasks_of(LABELS)).compute().values()]
    assert names == [["auc", "logloss"], ["rmse", "mae"], ["accuracy", "logloss"]]


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        (["acu"], "no metric 'acu'; there are accuracy, auc"),
        (["gauc"], "needs a `group`"),
        (["r2"], "but click is binary"),
        (["mae", mt.metrics.Mae], "two metrics are named 'mae'"),
        ([sk.roc_auc_score], "a subclass of mt.metrics.Metric"),
        (["no_module.Metric"], "cannot be imported"),
        ([{"_target_": "mae", "k": 3}], "cannot be made"),
    ],
)
def test_a_bad_choice_is_explained(metrics, message):
    with pytest.raises(mt.InputError, match=message):
        Evaluation(tasks_of(["click"], group=None), metrics)


def test_running_figures_are_those_of_the_latest_examples(monkeypatch):
    monkeypatch.setattr("monolith_torch.tasks.evaluation._RUNNING_ROWS", 25)
    tasks, random = tasks_of(["click"]), torch.Generator().manual_seed(0)
    running, latest = Evaluation.running(tasks), Evaluation(tasks, defaults=2)
    for step in range(10):
        outputs, chances = torch.rand(2, 10, 1, generator=random)
        for evaluation in [running, latest] if step >= 7 else [running]:
            evaluation.add(outputs, mt.Batch({}, torch.zeros(10, 0), chances.round(), torch.ones(10)))
    assert running.compute() == latest.compute() and running.examples == 100
