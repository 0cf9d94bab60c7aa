from importlib.resources import files
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import monolith_torch as mt
from monolith_torch.cli.experiments import runner
from monolith_torch.cli.experiments.collisions import collisions
from monolith_torch.cli.experiments.online import failure, sync
from monolith_torch.cli.experiments.results import Results
from monolith_torch.cli.experiments.trial import ExperimentTrial, TrialResult
from monolith_torch.cli.experiments.variants import variants_of
from monolith_torch.io import StoragePath
from tests.cli.commands import run, train

SMALL = ["data=synthetic", "data.rows=6000"]
EXPERIMENTS = sorted(file.name[:-5] for file in (files("monolith_torch.configs") / "experiment").iterdir())


def configure(arguments):
    """The config that the command would run."""
    with mock.patch.object(runner, "run_experiment") as run_experiment:
        run("experiment", *arguments)
    return run_experiment.call_args.args[0]


@pytest.fixture
def trial(tmp_path_factory):
    def make(*overrides):
        config = configure([*SMALL, "run_dir=unused", *overrides])
        return ExperimentTrial(config, config.data.load(), 0, tmp_path_factory.mktemp("trial"))

    return make


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_override_of_an_experiment_is_a_key(name):
    variants = variants_of(configure([f"experiment={name}", "run_dir=unused"]))
    assert len(set(map(repr, variants.values()))) == len(variants) > 1


def test_a_users_own_experiment_may_choose_their_own_model_and_keeps_the_keys_given(tmp_path):
    for group, content in {
        "experiment": "# @package _global_\nvariants: {mine: model=own}",
        "model": "_target_: monolith_torch.models.LogisticRegression",
    }.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "own.yaml").write_text(content)
    keys = ["experiment=own", *SMALL, "seeds=[0]", "table.max_rows=50", f"run_dir={tmp_path}/results"]
    run("experiment", *keys, "--config-dir", str(tmp_path))
    (result,) = pd.read_csv(tmp_path / "results/trials.csv").itertuples()
    assert result.variant == "mine" and 0 < result.rows <= 100


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "experiment=NAME; there are clicks, collisions"),
        (["experiment=models", "seeds=[]"], "seeds"),
        (["experiment=models", "protocol.name=sink"], "protocol.name=sink"),
        (["experiment=models", "+variants.last='model=nope'"], "model/nope"),
    ],
)
def test_a_mistake_is_named_before_any_trial(tmp_path, capsys, arguments, named):
    with pytest.raises(SystemExit):
        run("experiment", *SMALL, f"run_dir={tmp_path}/results", *arguments)
    assert named in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_trial_is_what_train_does(tmp_path):
    run("experiment", "experiment=models", *SMALL, "seeds=[1]", f"run_dir={tmp_path}/models (1)")
    aucs = pd.read_csv(tmp_path / "models (1)/trials.csv", index_col="variant")["auc"]
    metrics = train(tmp_path / "train", *SMALL, "model=dcn", "seed=1", "batch_size=1024")
    assert aucs["DCNv2"] == pytest.approx(metrics["test"]["auc"], abs=1e-6)
    assert aucs.nunique() == 6
    assert {file.name for file in (tmp_path / "models (1)").iterdir()} == {
        "table.md",
        "trials.csv",
        "plot.png",
    }


def test_hashing_merges_the_share_asked_for_and_baselines_keep_to_their_room(trial):
    made = trial("experiment=collisions", "schedule.epochs=2")
    (rows,) = made.data.raw()
    users, items = (len(np.unique(rows[name])) for name in ("user_id", "item_id"))
    hashed = collisions(made, table="md5", merged=[0.0773, 0.0286])
    assert 1 - hashed.metrics["user_id keys"] / users == pytest.approx(0.0773, abs=0.001)
    assert 1 - hashed.metrics["item_id keys"] / items == pytest.approx(0.0286, abs=0.001)
    assert len(hashed.curve) == 2
    for table in ("collisionless", "md5", "qr"):
        kept = collisions(made, table=table, rows_per_id=0.2).metrics["rows"]
        assert 0.18 * (users + items) < kept <= 0.2 * (users + items) + 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"table": "sha1"}, "protocol.table=sha1"),
        ({"table": "qr"}, "rows_per_id"),
        ({"table": "md5", "merged": [0.1]}, "for each"),
        ({"table": "md5", "merged": [0.1, 7.0]}, "below"),
    ],
)
def test_bad_collision_settings_are_named(trial, settings, message):
    with pytest.raises(mt.InputError, match=message):
        collisions(trial("experiment=collisions"), **settings)


def test_a_replica_scores_as_the_trainer_did_at_its_last_sync(trial):
    def curve(rows_every, dense_every):
        made = trial("experiment=sync_interval", "schedule.slices=4")
        return sync(made, rows_every=rows_every, dense_every=dense_every).curve

    made = trial("experiment=sync_interval")
    history, stream = made.data.split_by_time(5 / 7)
    replay = made.trainer().fit(history).replay(stream, 4).to_frame()
    online, frozen = (pytest.approx(replay[name].tolist(), abs=2e-4) for name in ("auc", "frozen_auc"))
    assert curve(None, None) == frozen != online
    assert (every_slice := curve(1, 1)) == online
    assert (np.array(curve(2, 2)) == every_slice).tolist() == [True, False, True, False]
    assert (np.array(curve(1, 3)) == every_slice).tolist() == [True, False, False, True]


def test_a_killed_server_changes_only_the_slices_after_it(trial):
    whole, failed = (
        failure(trial("experiment=reliability", "schedule.slices=4"), servers=servers)
        for servers in (None, 2)
    )
    assert (np.array(whole.curve) == failed.curve).tolist() == [True, True, False, False]
    assert failed.auc == pytest.approx(np.mean(failed.curve[2:]))


def test_the_table_pairs_seeds_and_keeps_the_order_of_variants(tmp_path):
    aucs = {("z", 0): 0.70, ("z", 1): 0.80, ("a", 0): 0.71, ("a", 1): 0.81}
    outcomes = {
        (variant, "", seed): TrialResult(auc, {"rows": 1000 + 2 * seed}, [auc, None], "slice")
        for (variant, seed), auc in aucs.items()
    }
    Results("title", outcomes).save(StoragePath(tmp_path))
    assert (tmp_path / "table.md").read_text(encoding="utf-8").splitlines() == [
        "|  | AUC | change | rows |",
        "| --- | --- | --- | --- |",
        "| z | 0.7500 ± 0.0707 |  | 1,001 |",
        "| a | 0.7600 ± 0.0707 | +0.0100 ± 0.0000 | 1,001 |",
    ]
    assert (tmp_path / "curves.csv").read_text().splitlines()[:2] == [
        "variant,column,seed,slice,auc",
        "z,,0,1,0.7",
    ]


def test_columns_make_a_grid():
    aucs = {("z", "y"): 0.1, ("a", "y"): 0.2, ("z", "b"): 0.3, ("a", "b"): 0.4}
    lines = (
        Results("title", {(*cell, 0): TrialResult(auc) for cell, auc in aucs.items()}).table().splitlines()
    )
    assert [lines[0], *lines[2:]] == ["|  | y | b |", "| z | 0.1000 | 0.3000 |", "| a | 0.2000 | 0.4000 |"]


def test_a_name_stays_text_in_a_spreadsheet(tmp_path):
    Results("title", {("=1+1", "+ crosses", 0): TrialResult(0.7, {}, [0.7], "epoch")}).save(
        StoragePath(tmp_path)
    )
    for name in ("trials.csv", "curves.csv"):
        assert pd.read_csv(tmp_path / name).iloc[0, :2].tolist() == ["'=1+1", "'+ crosses"]
