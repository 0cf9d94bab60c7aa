import json

import numpy as np
import pandas as pd
import pytest
from sklearn.inspection import permutation_importance
from sklearn.metrics import log_loss, roc_auc_score

import monolith_torch as mt
from monolith_torch.features import History, Label, Statistic
from monolith_torch.tasks import importance
from tests.cli.commands import run

COLUMNS = ["day", "item", "price", "noise"]


@pytest.fixture(scope="module")
def log():
    """Sorted by day, as a log is."""
    random, rows = np.random.default_rng(0), 6000
    day, item, price = np.arange(rows) // 1000, random.integers(20, size=rows), random.normal(size=rows)
    odds = 2 * (day % 2) + (item % 2) + 0.3 * price - 1.5
    columns = {"day": day, "item": item, "price": price, "noise": random.integers(5, size=rows)}
    return pd.DataFrame(
        columns | {"click": (random.logistic(size=rows) < odds).astype(int), "ts": np.arange(rows)}
    )


@pytest.fixture(scope="module")
def fitted(log, tmp_path_factory):
    data, folder = (
        mt.data.frame(log, ids=["noise", "item", "day"], numbers=["price"], labels=["click"]),
        tmp_path_factory.mktemp("run"),
    )
    model = mt.models.LogisticRegression(data.features)
    return mt.Trainer(model, run_dir=folder, progress=False).fit(data.shuffled(), epochs=3), data, folder


def test_it_is_scikit_learns_also_where_a_batch_has_one_value_of_a_feature(log, fitted, monkeypatch):
    monkeypatch.setattr(importance, "scoring_batch_size", lambda tasks: 1000)
    trainer, data, folder = fitted
    found, predictor = trainer.evaluate(data, importance=True), mt.load(folder)
    assert list(found) == COLUMNS and found.overall == trainer.evaluate(data)
    assert list(found["day"]) == ["auc", "logloss", "ne"]

    def scores(_, rows, clicks):
        predicted = predictor.predict(rows)
        return {"auc": roc_auc_score(clicks, predicted), "logloss": -log_loss(clicks, predicted)}

    expected = permutation_importance(
        trainer, log[COLUMNS], log.click, scoring=scores, n_repeats=5, random_state=0
    )
    for metric, own in expected.items():
        np.testing.assert_allclose(found.to_frame()[metric], own.importances_mean, atol=0.002, rtol=0.07)
    pd.testing.assert_frame_equal(predictor.evaluate(data, importance=True).to_frame(), found.to_frame())
    assert [each.get_text() for each in found.plot().get_yticklabels()] == COLUMNS

    sampled = trainer.evaluate(data, importance=1000)
    assert sampled.overall == found.overall and sampled["day"]["auc"] == pytest.approx(
        found["day"]["auc"], rel=0.3
    )


def test_histories_and_statistics_are_features_too_and_labels_nest(log, tmp_path):
    ids = [History("recent", key="noise", of=["click"], length=10)]
    labels = ["click", Label("price", kind="regression")]
    statistics = [Statistic("item_rate", key="item")]
    data = mt.data.frame(
        log, ids=["noise", "item", *ids], statistics=statistics, labels=labels, timestamp="ts"
    )
    trainer = mt.Trainer(mt.models.DIN(data.features), run_dir=tmp_path, progress=False).fit(
        data.shuffled(), 2
    )
    found = trainer.evaluate(data, importance=3000)
    assert set(found) == {"noise", "item", "recent", "item_rate"} and list(found["item"]["price"]) == [
        "rmse",
        "mae",
    ]
    assert next(iter(found)) == "recent" and found["recent"]["click"]["auc"] > 0.1  # it tells the day
    assert found["item_rate"]["click"]["auc"] != 0
    pd.testing.assert_frame_equal(
        mt.load(tmp_path).evaluate(data, importance=3000).to_frame(), found.to_frame()
    )


def test_the_command_prints_and_writes_it(log, fitted, tmp_path, capsys):
    log.to_csv(tmp_path / "log.csv", index=False)
    run(
        "evaluate",
        f"run_dir={fitted[2]}",
        f"input={tmp_path}/log.csv",
        "importance=true",
        f"output={tmp_path}/f.json",
    )
    report = json.loads((tmp_path / "f.json").read_text())
    expected = mt.load(fitted[2]).evaluate(fitted[1], importance=True)
    assert report["runs"] == {str(fitted[2]): pytest.approx(expected.overall)}
    assert report["importance"] == {
        str(fitted[2]): {name: pytest.approx(own) for name, own in expected.items()}
    }
    assert f"day {expected['day']['auc']:.4f}" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "options", [{"importance": "yes"}, {"importance": 1}, {"importance": True, "by": "day"}]
)
def test_a_bad_choice_is_refused(fitted, options):
    with pytest.raises(mt.InputError, match="importance"):
        fitted[0].evaluate(fitted[1], **options)
