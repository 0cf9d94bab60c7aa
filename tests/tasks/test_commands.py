"""Tasks from the command line, on a cluster, and through an encoded folder."""

import sys

import pytest

import monolith_torch as mt
from tests.cli.commands import run, train
from tests.tasks.logs import MIX, log

LABELS = (
    "data.labels=[click, {name: liked, column: stars, at_least: 4}, "
    "{name: watch, kind: regression, given: click}, {name: size, kind: multiclass, classes: [S, M, L]}]"
)


@pytest.fixture
def arguments(tmp_path):
    log(6000).to_csv(tmp_path / "log.csv", index=False)
    return [
        f"data.path={tmp_path}/log.csv",
        "data.ids=[user,item]",
        LABELS,
        "data.weight=w",
        "data.group=user",
    ]


def assert_learned(figures):
    assert figures["click"]["gauc"] > 0.6 and figures["liked"]["auc"] > 0.85
    assert figures["watch"]["rmse"] < 8000 and figures["size"]["accuracy"] > 0.55


def test_labels_weights_and_groups_are_config_keys(tmp_path, arguments):
    assert_learned(train(tmp_path / "run", *arguments, "batch_size=100", "data.negative_rate=0.5")["test"])
    assert mt.load(tmp_path / "run").features == mt.Features(
        ["user", "item"], labels=MIX, weight="w", group="user"
    )


@pytest.mark.slow
def test_two_workers_agree_on_the_units(tmp_path, arguments):
    cluster = ["cluster=local", "cluster.workers=2", "cluster.servers=1"]
    assert_learned(train(tmp_path / "run", *arguments, "batch_size=50", *cluster)["test"])
    deviation = log(6000).query("click").watch.std()
    assert mt.load(tmp_path / "run").model.base_rate.scale[2].item() == pytest.approx(deviation, rel=0.1)


@pytest.mark.parametrize(
    "loss",
    [
        ["loss={click: {_target_: torch.nn.BCEWithLogitsLoss, pos_weight: 9}, watch: torch.nn.L1Loss}"],
        [
            "loss.click._target_=torch.nn.functional.binary_cross_entropy_with_logits",
            "loss.click.pos_weight=9",
        ],
    ],
)
def test_a_loss_is_a_config_key(tmp_path, arguments, loss):
    figures = train(tmp_path / "run", *arguments, "batch_size=100", *loss)["test"]
    assert figures["click"]["calibration"] > 1.5
    assert figures["liked"]["calibration"] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("loss=huber", "the loss 'huber' cannot be built"),
        ("loss.clik=torch.nn.L1Loss", "loss names 'clik'"),
        ("data.labels=[{name: watch, kind: regresion}]", "no task of the kind 'regresion'"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, arguments, setting, message, capsys):
    with pytest.raises(SystemExit):
        train(tmp_path / "run", *arguments, setting)
    assert message in capsys.readouterr().err


def test_an_encoded_folder_keeps_labels_weights_and_groups(tmp_path, arguments):
    run("encode", *arguments, f"output={tmp_path}/encoded")
    source = mt.data.files(tmp_path / "log.csv", ids=["user", "item"], labels=MIX, weight="w", group="user")
    before, after = (next(iter(data.batches(6000))) for data in (source, mt.data.files(tmp_path / "encoded")))
    assert after.labels.numpy() == pytest.approx(before.labels.numpy(), nan_ok=True)
    assert after.weights.equal(before.weights) and after.groups.equal(before.groups)


OWN_TASK = """
import torch
import monolith_torch as mt

class Count(mt.tasks.Task):
    kind, default_metrics = "count_of_a_test", ("rmse",)

    def loss(self, outputs, targets):
        return torch.nn.functional.poisson_nll_loss(outputs[:, 0], targets, reduction="none")

    def predict(self, outputs):
        return outputs[:, 0].exp()
"""


def test_a_task_of_ones_own_resumes_and_is_imported_only_on_trust(tmp_path, arguments, monkeypatch):
    (tmp_path / "own_count.py").write_text(OWN_TASK)
    monkeypatch.syspath_prepend(tmp_path)
    own = [*arguments, "data.labels=[{name: stars, kind: count_of_a_test}]", "data.imports=[own_count]"]
    train(tmp_path / "run", *own, "batch_size=100")
    train(tmp_path / "run", *own, "batch_size=100", "schedule.epochs=2", "resume=true")
    train(tmp_path / "whole", *own, "batch_size=100", "schedule.epochs=2")
    expected = mt.load(tmp_path / "whole").predict(log(500))
    assert expected.mean() == pytest.approx(log(500).stars.mean(), rel=0.1)

    monkeypatch.delitem(sys.modules, "own_count")
    monkeypatch.delitem(mt.tasks.task._KINDS, "count_of_a_test")
    with pytest.raises(mt.InputError, match=r"kind .count_of_a_test.*trust=true"):
        mt.load(tmp_path / "run")
    assert "own_count" not in sys.modules
    assert (mt.load(tmp_path / "run", trust=True).predict(log(500)) == expected).all()
