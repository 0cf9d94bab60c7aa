"""Predictions for any mix of tasks: in Python, in a file, and over HTTP."""

import csv

import numpy as np
import pytest
import torch

import monolith_torch as mt
from monolith_torch.features import Label
from monolith_torch.ps.transport.flight import Credentials
from monolith_torch.serving.outputs import column_names, label_outputs
from monolith_torch.serving.shards.shard import shard_server
from monolith_torch.table.change import Shard
from tests.cli.commands import run
from tests.serving.client import PREDICT, serving, step_of
from tests.serving.runs import following, new_trainer
from tests.waiting import wait_until


class Range(mt.tasks.Task):
    """The 10th and the 90th percentile."""

    kind, width = "range", 2

    def loss(self, outputs, targets):
        errors, levels = targets[:, None] - outputs, torch.tensor([0.1, 0.9])
        return torch.maximum(levels * errors, (levels - 1) * errors).sum(1)

    def predict(self, outputs):
        return outputs.sort(dim=1).values


SIZES = ["=1+1", 'a,"b"', 7]
SIZE = Label("size", kind="multiclass", classes=SIZES)
MIXED = ["click", Label("watch", kind="regression"), SIZE, Label("span", column="watch", kind="range")]
USERS = {"user": [0, 1, 2]}
METADATA = "/v1/models/monolith/metadata"


def train(run_dir, labels, count=1500):
    user = np.arange(count) % 3
    rows = {"user": user, "click": user == 1, "watch": 100 + 50 * user, "size": [SIZES[n] for n in user]}
    data = mt.data.frame(rows, ids=["user"], labels=labels)
    new_trainer(run_dir, mt.models.DeepFM(data.features, dim=4, hidden=[8]), batch_size=16).fit(
        data, epochs=2
    )
    return run_dir


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("mixed"), MIXED)


@pytest.fixture(scope="module")
def expected(mixed):
    return mt.load(mixed).predict_by_label(USERS)


def outputs_of(answer):
    return {name.removeprefix("prediction_"): np.float32(values) for name, values in answer.items()}


def test_each_label_is_predicted_in_its_own_terms(mixed, expected):
    model = mt.load(mixed)
    with torch.no_grad():
        raw = model.features.encode(model.features.tabulate(USERS), labelled=False)
        logits = model.model(mt.Batch.from_arrow(model.features, raw))
    parts = [logits[:, :1].sigmoid(), logits[:, 1:2], logits[:, 2:5].softmax(1), logits[:, 5:].sort().values]
    np.testing.assert_array_equal(model.predict(USERS), torch.cat(parts, 1))
    np.testing.assert_array_equal(np.column_stack(list(expected.values())), model.predict(USERS))
    assert [each.shape for each in expected.values()] == [(3,), (3,), (3, 3), (3, 2)]
    np.testing.assert_allclose(expected["watch"], [100, 150, 200], atol=25)
    assert expected["size"].argmax(1).tolist() == [0, 1, 2]
    assert model.predict({"user": []}).shape == (0, 7)
    with following(mixed) as live:
        np.testing.assert_equal(live.predict_by_label(USERS), expected)
        assert live.columns == model.columns


def test_the_command_names_a_column_for_each_class(mixed, tmp_path):
    (tmp_path / "new.csv").write_text("user\n0\n1\n2\n")
    run("predict", f"run_dir={mixed}", f"input={tmp_path / 'new.csv'}", f"output={tmp_path / 'out.csv'}")
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    names = ["click", "watch", "size_=1+1", 'size_a,"b"', "size_7", "span_0", "span_1"]
    assert header == ["user", *(f"prediction_{name}" for name in names)]
    np.testing.assert_array_equal(np.float32(rows)[:, 1:], mt.load(mixed).predict(USERS))


def test_a_class_does_not_take_the_column_of_another_label():
    tasks = mt.tasks.Tasks(
        mt.Features(["user"], labels=["a_b", Label("a", kind="multiclass", classes=["b", "c"])])
    )
    assert column_names(label_outputs(tasks)) == ["prediction_a_b", "prediction_a:b", "prediction_a:c"]


def test_both_rest_shapes_and_the_metadata_name_the_classes(mixed, expected):
    with serving(mixed) as client:
        by_column = client.post(PREDICT, json={"inputs": USERS}).json()
        by_row = client.post(PREDICT, json={"instances": [{"user": n} for n in range(3)]}).json()
        metadata = client.get(METADATA).json()
    np.testing.assert_equal(outputs_of(by_column["outputs"]), expected)
    outputs = by_column["outputs"]
    assert by_row["predictions"] == [{name: outputs[name][row] for name in outputs} for row in range(3)]
    classes = {"prediction_size": SIZES, "prediction_span": [0, 1]}
    assert by_column["classes"] == by_row["classes"] == metadata["classes"] == classes
    described = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]["outputs"]
    shapes = {name: [dim["size"] for dim in each["tensor_shape"]["dim"]] for name, each in described.items()}
    assert shapes == dict(zip(outputs, [["-1"], ["-1"], ["-1", "3"], ["-1", "2"]], strict=True))


def test_shards_give_the_same(mixed, expected):
    first, second = (shard_server(mixed, Shard(n, 2), "127.0.0.1", 0, Credentials(), 0.01) for n in range(2))
    with first as a, second as b, serving(None, shards=[a, b]) as client:
        wait_until(lambda: step_of(client))
        answer = client.post(PREDICT, json={"inputs": USERS}).json()
    np.testing.assert_equal(outputs_of(answer["outputs"]), expected)


def test_one_label_of_many_classes_gives_a_list_for_each_row_up_to_a_limit(tmp_path):
    classes = [*SIZES, *range(10, 1507)]
    predicted = mt.load(train(tmp_path, Label("size", kind="multiclass", classes=classes), 30)).predict(
        {"user": 1}
    )
    with serving(tmp_path, max_batch=3) as client:
        by_row = client.post(PREDICT, json={"instances": [1]}).json()
        shared = client.post(PREDICT, json={"inputs": {"user": 1, "other": [0, 0]}}).json()
        refused = client.post(PREDICT, json={"inputs": USERS})
    np.testing.assert_array_equal(np.float32(by_row["predictions"]), predicted)
    assert shared["outputs"] == by_row["predictions"] * 2
    assert shared["classes"] == {"prediction_size": classes}
    assert refused.status_code == 413 and "4,500 numbers" in refused.json()["error"]


@pytest.mark.parametrize(
    ("owner", "method", "wrong", "logged"),
    [
        (
            mt.models.DeepFM,
            "forward",
            lambda _, batch: torch.zeros(len(batch), 2),
            "must return logits of shape",
        ),
        (Range, "predict", lambda _, outputs: outputs.T, "predict must return a row for each of 3"),
    ],
)
def test_a_wrong_shape_is_the_fault_of_the_server(mixed, monkeypatch, caplog, owner, method, wrong, logged):
    monkeypatch.setattr(owner, method, wrong)
    with serving(mixed) as client:
        assert client.post(PREDICT, json={"inputs": USERS}).status_code == 500
        assert client.post(PREDICT, json={"inputs": {"user": 1.5}}).status_code == 400
    assert logged in caplog.text
