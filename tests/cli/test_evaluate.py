import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

import monolith_torch as mt
from monolith_torch.features import Label
from tests.cli.commands import run, train
from tests.metrics.logs import TIME, log_of
from tests.stand_ins import write_stand_ins
from tests.training.runs import deepfm, trainer_of

RUNS = {
    "a": {"ids": ["user"], "labels": ["click"], "timestamp": "ts", "weight": "w"},
    "b": {"ids": ["user", "item"], "labels": ["click"], "group": "user"},
    "c": {"ids": ["item"], "labels": [TIME, Label("size", kind="multiclass", classes=["S", "M", "L", "XL"])]},
    "d": {"ids": ["item"], "labels": [Label("click", column="time", at_least=1200)]},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, columns in RUNS.items():
        data = mt.data.frame(log_of(1000), **columns)
        trainer_of(deepfm(data)).fit(data).save(folder / name)
    return folder


@pytest.fixture
def log(runs, monkeypatch):
    monkeypatch.chdir(runs)
    rows = log_of(700, seed=1).drop(columns="ts")
    rows.to_csv("new.csv", index=False)
    return rows


def evaluate(*arguments):
    run("evaluate", "output=figures.json", *arguments)
    with open("figures.json", encoding="utf-8") as file:
        return json.load(file)


def test_runs_stand_side_by_side_under_one_weight_and_group_and_do_not_change(log, runs, capsys):
    def contents():
        return {path: path.read_bytes() for path in runs.glob("[ab]/**/*") if path.is_file()}

    before = contents()
    report = evaluate("run_dir=[a,b]", "input=new.csv", "by=country", "metrics=pr_auc")
    assert (report["examples"], report["weight"], report["group"]) == (700, "w", "user")
    chances = {name: mt.load(name).predict(log) for name in "ab"}
    chances["constant"] = np.full(700, np.average(log.click, weights=log.w))
    for part, rows in ((report, log), (report["segments"]["007"], log[log.country == "007"])):
        assert part["examples"] == len(rows)
        for name, figures in (part["runs"] | {"constant": part["constant"]}).items():
            own = chances[name][rows.index]
            assert figures["logloss"] == pytest.approx(sk.log_loss(rows.click, own, sample_weight=rows.w))
            assert figures["pr_auc"] == pytest.approx(
                sk.average_precision_score(rows.click, own, sample_weight=rows.w), abs=1e-3
            )
    assert [report["constant"][name] for name in ("auc", "gauc", "ne", "calibration")] == pytest.approx(
        [0.5, 0.5, 1, 1]
    )
    assert report["segments"][""]["examples"] == log.country.isna().sum()
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[2] == ["segment", "examples", "run", "auc", "logloss", "ne", "calibration", "gauc", "pr_auc"]
    assert lines[4][:4] == ["(all)", "700", "b", f"{report['runs']['b']['auc']:.4f}"]
    assert contents() == before


def test_each_label_has_its_best_constant(log, capsys):
    report = evaluate("run_dir=[b,c]", "input=new.csv", "metrics=[r2,tests.metrics.logs.LargestMiss]")
    assert {name: list(figures) for name, figures in report["runs"].items()} == {
        "b": ["click"],
        "c": ["time", "size"],
    }
    constant, shares = report["constant"], log["size"].value_counts(normalize=True)
    assert [constant["time"]["rmse"], constant["time"]["r2"]] == pytest.approx(
        [log.time.std(ddof=0), 0], abs=1e-5
    )
    assert constant["size"] == pytest.approx({"accuracy": shares.max(), "logloss": -shares @ np.log(shares)})
    assert constant["click"]["largest_miss"] == pytest.approx(1 - log.click.mean())
    assert capsys.readouterr().out.count("(constant)") == 3


def test_a_file_needs_no_weights_and_may_be_in_any_dialect(log, capsys):
    log.drop(columns="w").to_csv("plain.csv", index=False, sep=";", encoding="utf-16")
    report = evaluate("run_dir=a", "input=plain.csv", "data.encoding=utf-16")
    assert report["weight"] is None and "has no column 'w', the weight of a" in capsys.readouterr().err
    assert report["runs"]["a"]["logloss"] == pytest.approx(sk.log_loss(log.click, mt.load("a").predict(log)))


def test_movielens_ratings_are_labelled_as_in_training(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_stand_ins(tmp_path)
    choice = "metrics=[mae,{_target_:tests.metrics.logs.LargestMiss,scale:100}]"
    trained = train(tmp_path / "run", "data=movielens", "data.path=ml-1m.zip", choice)
    assert trained["test"]["largest_miss"] > 100 * trained["test"]["mae"]
    rows = pd.DataFrame({"user_id": range(40), "movie_id": 7, "rating": [3, 4] * 20})
    (tmp_path / "u.dat").write_text("".join(f"{u}::{m}::{r}::978300760\n" for u, m, r in rows.to_numpy()))
    expected = sk.log_loss(rows.rating > 3, mt.load("run").predict(rows))
    assert evaluate("run_dir=run", "input=u.dat")["runs"]["run"]["logloss"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run_dir=[a,d]"], "evaluate these runs one by one"),
        (["run_dir=[a,nowhere]"], "nowhere"),
        (["run_dir=[]"], "no run to evaluate"),
        (["run_dir=a", "metrics=[r2]"], "click is binary"),
        (["run_dir=a", "weight=amount"], "no column 'amount'"),
        (["run_dir=a", "input=unlabelled.csv"], "no column 'click'"),
        (["run_dir=a", "output=a/metrics.json"], "a run's own file"),
        (["run_dir=a", "output=new.csv"], "must end in .json"),
    ],
)
def test_what_cannot_be_scored_is_explained(log, capsys, arguments, message):
    log.drop(columns="click").to_csv("unlabelled.csv", index=False)
    with pytest.raises(SystemExit):
        run("evaluate", "input=new.csv", *arguments)
    assert message in capsys.readouterr().err
