"""With 1 negative in 10 kept, predictions on held-out synthetic data average within 5% of the true rate."""

import numpy as np
import pyarrow as pa
import pytest

import monolith_torch as mt
from tests.streaming.jobs import call

SEVERAL = ["click", "buy", "hide"]


@pytest.fixture(scope="module")
def log():
    """Some who click buy, and some who do not hide the item: a negative for one label is kept for another."""
    log = pa.concat_tables(mt.data.synthetic(500_000).raw()).to_pandas()
    draws = np.random.default_rng(0).random((2, len(log)))
    log["buy"] = log["click"] * (draws[0] < np.where(log["price"] < 10, 0.5, 0.2))
    log["hide"] = (1 - log["click"]) * (draws[1] < 0.1)
    # In a random order, so that the drift of tastes is not taken for a bias.
    log = log.sample(frac=1, random_state=0).assign(timestamp=log["timestamp"].to_numpy())
    return log[:400_000], log[400_000:]


def columns(labels):
    named = {"data.ids": "[user_id,item_id]", "data.numbers": "[price]", "data.timestamp": "timestamp"}
    return named | {"data.labels": f"[{','.join(labels)}]"}


def predicted_over_true(run_dir, held_out, labels):
    means = mt.load(run_dir, trust=True).predict(held_out).mean(axis=0)
    print(ratios := np.atleast_1d(means / held_out[labels].mean().to_numpy()))
    return ratios


def check_the_default_model(run_dir, held_out, labels):
    """Uncorrected, the rare labels would be 2.5 times too high. A topic's order varies from run to run."""
    np.testing.assert_allclose(predicted_over_true(run_dir, held_out, labels), 1, atol=0.15)


def train_on_sampled_files(rows, labels, folder, more):
    rows.to_parquet(folder / "log.parquet")
    settings = {"data.path": folder / "log.parquet", "data.negative_rate": 0.1, "schedule.holdout": 0}
    call("train", columns(labels) | settings | {"run_dir": folder / "run"} | more)


def test_a_model_that_settles_is_right_for_every_label(log, tmp_path):
    rows, held_out = (part.assign(band=part["price"] // 10) for part in log)
    one_weight_a_band = {"model": "lr", "model._target_": "tests.streaming.tally.Tally", "data.ids": "[band]"}
    train_on_sampled_files(rows, SEVERAL, tmp_path, one_weight_a_band | {"optimizer.rows.lr": 0.5})
    np.testing.assert_allclose(predicted_over_true(tmp_path / "run", held_out, SEVERAL), 1, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("labels", [["click"], SEVERAL], ids=["one", "several"])
def test_sampled_files(log, labels, tmp_path):
    train_on_sampled_files(log[0], labels, tmp_path, {})
    check_the_default_model(tmp_path / "run", log[1], labels)


@pytest.mark.slow
def test_sampled_by_the_joiner_and_trained_on_online(log, new_topic, tmp_path):
    labels = SEVERAL
    log[0].to_parquet(tmp_path / "log.parquet")
    logs, url = {name: tmp_path / f"{name}.jsonl" for name in ("feature_log", "action_log")}, new_topic()
    call("simulate", columns(labels) | logs | {"data.path": tmp_path / "log.parquet"})
    call("join", logs | {"output": url, "labels": columns(labels)["data.labels"], "negative_rate": 0.1})
    online = {"schedule": "online", "schedule.stream": url, "schedule.drain": True}
    call("train", columns(labels) | online | {"run_dir": tmp_path / "run"})
    check_the_default_model(tmp_path / "run", log[1], labels)
