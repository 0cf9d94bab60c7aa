import json
import signal
import subprocess
import sys
import textwrap

import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf

import monolith_torch as mt
from tests.cli.commands import run, train
from tests.training.runs import assert_same_weights

SYNTHETIC = ("data=synthetic", "data.rows=3000")


def test_replay_leaves_only_the_run_behind(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    metrics = train(tmp_path / "run", *SYNTHETIC, "schedule=replay", "schedule.slices=3")
    assert metrics["examples"] == 3000 and {"auc", "frozen_auc"} <= set(metrics["online"])
    assert f"frozen_auc {metrics['online']['frozen_auc']:.4f}" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    run("inspect", "run_dir=run")
    shown = capsys.readouterr().out
    assert all(
        fact in shown for fact in ["DeepFM", "synthetic", "user_id, item_id", "evicted", "pause_seconds"]
    )


@pytest.mark.parametrize(
    "choice",
    [
        *(f"model={name}" for name in ["lr", "wide_deep", "dcn", "dlrm", "multi_tower"]),
        *(f"optimizer={name}" for name in ["sgd", "adam", "ftrl", "rowwise_adagrad"]),
        *(f"table={name}" for name in ["hash", "qr"]),
    ],
)
def test_every_choice_learns(tmp_path, choice):
    assert train(tmp_path, "data=synthetic", "data.rows=20000", "batch_size=64", choice)["test"]["auc"] > 0.6


def test_settings_reach_the_model_and_the_tables(tmp_path):
    settings = [
        "model.dim=3",
        "model.hidden=[5]",
        "table.min_count=2",
        "table.per_feature.user_id.max_rows=7",
    ]
    metrics = train(
        tmp_path,
        *SYNTHETIC,
        *settings,
        "table.expire_after=30d",
        "data.ids=[{kind: cross, of: [user_id, item_id]}]",
    )
    model = mt.load(tmp_path).model
    assert model.deep[0].weight.shape == (5, 3 * 3 + 1)
    assert (metrics["tables"]["user_id"]["rows"], model.tables["item_id"].config.min_count) == (7, 2)


def test_a_table_has_an_optimizer_of_its_own(tmp_path):
    frozen = ["optimizer.groups.still.name=sgd", "optimizer.groups.still.lr=0"]
    train(tmp_path, *SYNTHETIC, "table.init=constant", "table.per_feature.user_id.group=still", *frozen)
    tables = mt.load(tmp_path).model.tables
    vectors = tables({name: tables[name].ids()[:5] for name in ("user_id", "item_id")})
    assert [len(vectors[name].unique()) > 2 for name in vectors] == [False, True]


def test_a_multirun_writes_a_folder_for_each_job_and_a_seed_fixes_it(tmp_path):
    run("train", "--multirun", *SYNTHETIC, "schedule.split=random", "seed=1,2,1", f"run_dir={tmp_path}")
    first, second, third = (mt.load(tmp_path / job).model for job in "012")
    assert_same_weights(first, third)
    assert not torch.equal(first.deep[0].weight, second.deep[0].weight)


@pytest.mark.parametrize("name", ["log (1).csv", "date=2024-01-01/a,b.csv", "2024_01", "[é] '1'.csv"])
def test_paths_work_as_typed(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("2024_01,y\n" + "a,0\nb,1\n" * 5)
    run("train", f"data.path={name}", "data.ids=[2024_01]", "data.labels=[y]", f"run_dir=~/run {name}")
    assert (
        json.loads((tmp_path / f"run {name}" / "metrics.json").read_text())["tables"]["2024_01"]["rows"] == 2
    )


def test_a_model_of_ones_own_comes_from_a_config_folder_and_loads_only_with_trust(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = """
        import monolith_torch as mt

        class Scaled(mt.models.Model):
            def __init__(self, features, scale, table=None):
                super().__init__(features, 2, table=table)
                self.scale = scale

            def forward(self, batch):
                return self.scale * self.embed(batch)[0].stack("vector").sum(dim=(1, 2))
    """
    (tmp_path / "scaled_model.py").write_text(textwrap.dedent(source))
    (tmp_path / "conf" / "model").mkdir(parents=True)
    (tmp_path / "conf/model/two_tower.yaml").write_text("_target_: scaled_model.Scaled\nscale: 1\n")
    train(tmp_path / "run", "--config-dir", "conf", *SYNTHETIC, "model=two_tower", "model.scale=3")
    with pytest.raises(mt.InputError, match="trust=true"):
        mt.load("run")
    assert mt.load("run", trust=True).model.scale == 3
    assert mt.load("run", model=sys.modules.pop("scaled_model").Scaled).model.scale == 3


def test_a_password_is_neither_stored_nor_shown(tmp_path, capsys):
    train(tmp_path, *SYNTHETIC, "kafka.sasl_plain_password=sesame")
    assert OmegaConf.load(tmp_path / "settings.yaml").data.rows == 3000
    with pytest.raises(SystemExit):
        train(tmp_path, *SYNTHETIC, "kafka.sasl_plain_password=sesame")
    assert "sesame" not in "".join(capsys.readouterr()) + (tmp_path / "settings.yaml").read_text()


def test_sigterm_saves_and_resume_ends_as_if_never_stopped(tmp_path):
    settings = ["data=synthetic", "data.rows=20000", "batch_size=32", "threads=1", "table.min_count=2"]
    command = [sys.executable, "-m", "monolith_torch", "train", f"run_dir={tmp_path}/a", "snapshot_every=20"]
    with subprocess.Popen([*command, *settings], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "snapshot" in line)
        process.send_signal(signal.SIGTERM)
        assert "resume=true" in process.stderr.read()
    assert process.returncode == 130
    resumed, whole = train(tmp_path / "a", *settings, "resume=true"), train(tmp_path / "b", *settings)
    assert (resumed["examples"], resumed["test"]) == (16000, whole["test"])
    assert_same_weights(mt.load(tmp_path / "a").model, mt.load(tmp_path / "b").model)


def test_predict_keeps_the_rows_and_their_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    users = ["0196", "196", "18446744073709551615", "NA", "=1+1", "山田", "68e10000", "a,'b\""]
    pd.DataFrame({"user": users * 20, "click": [0, 1] * 80, "buy": [0, 0, 0, 1] * 40}).to_csv("log.csv")
    train(tmp_path / "run", "data.path=log.csv", "data.ids=[user]", "data.labels=[click,buy]", "batch_size=8")
    pd.DataFrame({"note": "007", "User": users[::-1]}).to_csv("new.csv", index=False)
    run("predict", "run_dir=run", "input=new.csv", "output=scores.csv")
    scores = pd.read_csv("scores.csv", dtype=str, keep_default_na=False)
    assert scores.columns.tolist() == ["note", "User", "prediction_click", "prediction_buy"]
    assert scores.User.tolist() == [user.replace("=", "'=") for user in users[::-1]]
    assert set(scores.note) == {"007"}
    predictions = scores.iloc[:, 2:].astype(float).to_numpy()
    assert predictions == pytest.approx(mt.load("run").predict({"user": users[::-1]}))
    assert (predictions[:, 0] > 0.5).tolist() == [True, False] * 4


def test_criteos_unlabelled_file_is_scored(real_data, tmp_path):
    train(tmp_path, "data=criteo", f"data.path={real_data}/criteo/kaggle-2k.csv")
    run(
        "predict",
        f"run_dir={tmp_path}",
        f"input={real_data}/criteo/unlabelled-1k.txt",
        f"output={tmp_path}/s.csv",
    )
    predictions = pd.read_csv(tmp_path / "s.csv").prediction
    assert len(predictions) == 1000 and 0.1 < predictions.mean() < 0.4


def test_encode_writes_what_train_reads(tmp_path):
    run("encode", *SYNTHETIC, "min_count=1", f"output={tmp_path}/encoded")
    encoded, raw = train(tmp_path / "a", f"data.path={tmp_path}/encoded"), train(tmp_path / "b", *SYNTHETIC)
    assert [table["rows"] for table in encoded["tables"].values()] == [
        t["rows"] for t in raw["tables"].values()
    ]
