"""Metrics as a trainer gives them: the user's own, by segment, in a replay, online, and as a curve."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

import monolith_torch as mt
from monolith_torch.features import Label
from tests.metrics.logs import TIME, LargestMiss, log_of
from tests.training.runs import deepfm, trainer_of

COLUMNS = {"ids": ["user", "item"], "labels": ["click"], "timestamp": "ts"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    data, folder = mt.data.frame(log_of(2000), **COLUMNS), tmp_path_factory.mktemp("run")
    trainer = trainer_of(deepfm(data), metrics=["pr_auc", LargestMiss], run_dir=folder).fit(data)
    return trainer, folder


def figures_of(rows):
    return {
        "examples": len(rows),
        "auc": sk.roc_auc_score(rows.click, rows.chance),
        "logloss": sk.log_loss(rows.click, rows.chance),
        "largest_miss": (rows.click - rows.chance).abs().max(),
    }


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_segments_of_an_unread_column_survive_any_order_and_match_scikit_learn(trained, tmp_path, suffix):
    (trainer, folder), log, path = (
        trained,
        log_of(1500, seed=1).assign(row=range(1500)),
        tmp_path / f"a.{suffix}",
    )
    if suffix == "jsonl":
        log.to_json(path, orient="records", lines=True)
    else:
        getattr(log, f"to_{suffix}")(path, index=False)
    test = mt.data.files(path, **COLUMNS, numbers=["row"]).split_randomly(0.3)[1].split_by_time(0.2)[1]
    rows = log.iloc[test.to_frame().row.astype(int)].assign(chance=mt.load(folder).predict(test))
    result = trainer.evaluate(test, by="Country")
    assert list(result) == ["007", "Côte d'Ivoire", "NA", None]
    for country, figures in result.items():
        expected = figures_of(rows[rows.country.fillna("") == (country or "")])
        assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert (
        result.overall == json.loads((folder / "metrics.json").read_text())["test"] == trainer.evaluate(test)
    )
    assert result.to_frame().loc["NA", "pr_auc"] == result["NA"]["pr_auc"]
    served = mt.load(folder).evaluate(test, by="country", metrics=["pr_auc", LargestMiss])
    assert served["NA"] == pytest.approx(result["NA"])


def test_segments_keep_their_type_and_their_rows_through_sampling(trained):
    log = log_of(900, seed=2)
    log = log.assign(
        age=np.array([9, 10, 100])[log.click + (log.user % 2) * log.click], day=pd.Timestamp("2024-01-31")
    )
    data = mt.data.frame(log, **COLUMNS).sample_negatives(0.3)
    by_age = trained[0].evaluate(data, by="age")
    assert list(by_age) == [9, 10, 100] and by_age[10]["examples"] == (log.age == 10).sum()
    assert by_age[9]["calibration"] is None and by_age[9]["examples"] == len(data) - log.click.sum()
    assert list(trained[0].evaluate(data, by="day")) == [pd.Timestamp("2024-01-31")]


def test_only_the_scored_rows_count_towards_the_limit_of_segments(trained):
    data = mt.data.frame(log_of(1001).assign(row=range(1001), tags=[["a"]] * 1001), **COLUMNS)
    assert len(trained[0].evaluate(data.head(20), by="row")) == 20
    refusals = {"row": "over 1,000 values", "tags": "one value in a row", "city": "no such column"}
    for by, message in refusals.items():
        with pytest.raises(mt.InputError, match=message):
            trained[0].evaluate(data, by=by)


def test_the_scored_data_may_name_its_own_weight_and_group(trained):
    (trainer, folder), log = trained, log_of(600, seed=3)
    figures = trainer.evaluate(mt.data.frame(log, **COLUMNS, weight="w", group="country"))
    expected = sk.log_loss(log.click, mt.load(folder).predict(log), sample_weight=log.w)
    assert figures["logloss"] == pytest.approx(expected) and figures["gauc"] > 0.5


def test_the_calibration_curve_is_scikit_learns(trained):
    (trainer, folder), log = trained, log_of(1000, seed=4).drop_duplicates(["user", "item"]).head(500)
    curve = trainer.calibration_curve(mt.data.frame(log, **COLUMNS), bins=5)
    chances = mt.load(folder).predict(log)
    observed, predicted = calibration_curve(log.click, chances, n_bins=5, strategy="quantile")
    expected = pd.DataFrame({"label": "click", "predicted": predicted, "observed": observed, "weight": 100.0})
    pd.testing.assert_frame_equal(curve.to_frame(), expected)
    assert curve.plot(Figure().add_subplot()).lines[0].get_ydata() == pytest.approx(observed)


def test_a_replay_has_the_metrics_of_each_kind_of_label(tmp_path):
    labels = [TIME, "click", Label("size", kind="multiclass", classes=["S", "M", "L"])]
    data = mt.data.frame(log_of(1200), **COLUMNS | {"labels": labels})
    trainer = trainer_of(deepfm(data), metrics=[LargestMiss()], run_dir=tmp_path)
    replay = trainer.replay(data, slices=3)
    online = json.loads((tmp_path / "metrics.json").read_text())["online"]
    assert online == replay.metrics and online["time"]["rmse"] < online["time"]["frozen_rmse"]
    assert {label: list(figures)[::2] for label, figures in online.items()} == {
        "time": ["rmse", "mae", "largest_miss"],
        "click": ["auc", "logloss", "ne", "calibration", "largest_miss"],
        "size": ["accuracy", "logloss"],
    }
    table = pd.read_csv(tmp_path / "replay.csv")
    assert table.frozen_mae.mean() == pytest.approx(online["time"]["frozen_mae"])
    assert replay.plot(Figure().add_subplot()).lines[0].get_ydata() == pytest.approx(table.rmse.dropna())
    assert len(replay.plot(Figure().add_subplot(), metric="logloss").lines) == 4
    assert "click.auc" in trainer.evaluate(data, by="country").to_frame()
    assert set(trainer.calibration_curve(data).to_frame().label) == set(online)


def test_an_online_pass_has_the_metrics_of_its_examples_before_it_trained_on_them():
    log = log_of(600)
    data = mt.data.frame(log, **COLUMNS, group="country", weight="w")
    stream = SimpleNamespace(features=data.features, rows=None, fingerprint="a stream", read=data.read)
    trainer = trainer_of(deepfm(data), metrics=[LargestMiss], batch_size=600).fit(data)
    before = trainer.evaluate(data)
    assert trainer.fit_online(stream).metrics["online"] == pytest.approx(before | {"lag": 0})
    assert before["largest_miss"] != trainer.evaluate(data)["largest_miss"] and "gauc" in before


def test_a_metric_that_suits_no_label_is_refused_before_training():
    data = mt.data.frame(log_of(200), **COLUMNS)
    trainer = trainer_of(deepfm(data), metrics=["r2"])
    with pytest.raises(mt.InputError, match="click is binary"):
        trainer.fit(data)
    assert trainer.step == 0
