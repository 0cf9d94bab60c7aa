import json

import pandas as pd
import pytest

from monolith_torch.cli.sweep import Sweep
from tests.cli.commands import run

TRAIN = ["train", "--multirun", "data=synthetic", "data.rows=3000", "progress=false", "run_dir=search"]
OPTUNA = ["hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0"]


@pytest.fixture
def told(tmp_path, monkeypatch):
    """What the sweeper is told of each trial."""
    monkeypatch.chdir(tmp_path)
    values, record = [], Sweep.record
    monkeypatch.setattr(Sweep, "record", lambda *arguments: values.append(record(*arguments)) or values[-1])
    return values


@pytest.mark.parametrize(
    ("keys", "metric", "sign"),
    [
        ([], "logloss", 1),
        (["objective=auc"], "auc", -1),
        (["objective=auc", "hydra.sweeper.direction=maximize"], "auc", 1),
    ],
)
def test_optuna_seeks_the_better_validation_metric_in_either_direction(
    told, tmp_path, capsys, keys, metric, sign
):
    space = [
        "optimizer.rows.lr=tag(log,interval(0.01,0.5))",
        "model.dim=choice(4,8)",
        "hydra.sweeper.n_trials=3",
    ]
    run(*TRAIN, *OPTUNA, "schedule.validation=0.2", *space, *keys)
    figures = [
        json.loads((tmp_path / f"search/{n}/metrics.json").read_text())["validation"][metric]
        for n in range(3)
    ]
    assert told == [sign * each for each in figures]
    trials, best = pd.read_csv("search/trials.csv"), figures.index((max if metric == "auc" else min)(figures))
    assert trials.trial[0] == best and f"is in search/{best}." in capsys.readouterr().out
    assert trials["optimizer.rows.lr"].nunique() == 3 and "data.rows" not in trials
    assert list(trials.sort_values("trial")[f"validation/{metric}"]) == pytest.approx(figures)
    assert {file.name for file in tmp_path.iterdir()} == {"search"}


def test_a_trial_that_diverges_is_the_worst_and_the_search_goes_on(told):
    grid = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "optimizer.dense.lr=choice(1e9,0.01)"]
    run(*TRAIN, *grid, "schedule.validation=0.2", "hydra.sweeper.storage=sqlite:///study.db")
    trials = pd.read_csv("search/trials.csv")
    assert list(trials["optimizer.dense.lr"]) == [0.01, 1e9] and list(trials.iloc[:, -1].isna()) == [
        False,
        True,
    ]
    assert max(told) == float("inf")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["objective=acu"], "objective='acu' must be one of auc"),
        (["schedule.split=none"], "schedule.validation"),
        (["optimizer.rows.lr=interval(0.1,0.01)"], "error: the keys cannot be used"),
    ],
)
def test_a_search_that_cannot_compare_says_so_at_its_first_trial(told, capsys, keys, cause):
    with pytest.raises(SystemExit):
        run(*TRAIN, *OPTUNA, "seed=range(0,9)", *keys)
    assert cause in capsys.readouterr().err and not told


def test_trials_with_different_metrics_are_not_ranked_and_a_search_with_no_result_fails(told, capsys):
    run(*TRAIN, "schedule.validation=0,0.2")
    assert list(pd.read_csv("search/trials.csv").trial) == [0, 1] and "best" not in capsys.readouterr().out
    with pytest.raises(SystemExit):
        run(*TRAIN, *OPTUNA, "hydra.sweeper.n_trials=1", "optimizer.dense.lr=interval(1e9,2e9)", "run_dir=b")
    assert "every trial diverged" in capsys.readouterr().err
