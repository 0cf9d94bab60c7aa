"""What TensorFlow Serving's clients send and expect. `json.dumps` writes NaN and Infinity as they do."""

import base64
import json
from math import inf, nan

import numpy as np
import pytest

import monolith_torch as mt
from monolith_torch.serving.http import tensor_json
from tests.serving.client import metrics_of, serving
from tests.serving.runs import FEATURES, new_model, new_trainer

MODEL = "/v1/models/007"
ROW = {"user": 7, "item": 50, "tags": [1, 2], "price": 3.0}
PLAIN = {"user": [7, "né", None], "item": [50, 2**64 - 1, 3], "tags": [[1], [2], []], "price": [3.5, None, 1]}


def b64(data):
    return {"b64": base64.b64encode(data).decode()}


def both_formats(columns):
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return {"inputs": columns}, {"instances": rows}


def post(client, body, path=MODEL):
    return client.post(f"{path}:predict", content=body if isinstance(body, str) else json.dumps(body))


def scores_of(response):
    assert response.status_code == 200, response.text
    return np.float32(next(iter(response.json().values()))).tolist()


@pytest.fixture(scope="module")
def model(run_dir):
    return mt.load(run_dir)


@pytest.fixture(scope="module")
def client(run_dir):
    with serving(run_dir, model_name="007", max_body_mb=0.1, max_batch=300) as client:
        yield client


SPELLINGS = {
    "NaN": PLAIN | {"user": [7, "né", nan], "tags": [[1, nan], [2], nan], "price": [3.5, nan, 1]},
    "unread infinity": PLAIN | {"unread": [inf, -inf, 0]},
    "columns of one": {name: [[value] for value in PLAIN[name]] for name in PLAIN}
    | {"tags": [[1], [2], [""]]},
    "b64": PLAIN | {"user": [b64(b"7"), b64("né".encode()), b64(b"")], "tags": [[b64(b"1")], b64(b"2"), []]},
    "loose b64": PLAIN | {"user": [{"b64": "Nw"}, {"b64": "bs\nOp\n"}, None]},
    "all at once": PLAIN | {"user": [[7], [b64("né".encode())], [nan]], "price": [[3.5], [nan], [1]]},
}


@pytest.mark.parametrize("columns", SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_scores_as_the_plain_one(client, model, columns):
    for body in both_formats(columns):
        assert scores_of(post(client, body)) == model.predict(PLAIN).tolist()


def test_one_value_or_one_bag_stands_for_every_row(client, model):
    body = {"inputs": {"user": [[7]], "item": [[1], [2], [3]], "tags": [[4]], "price": [[nan]]}}
    expected = model.predict({"user": 7, "item": [1, 2, 3], "tags": "4", "price": None})
    assert scores_of(post(client, body)) == expected.tolist()


def test_the_log_has_the_values_that_were_scored(run_dir, model, tmp_path):
    log, scores = tmp_path / "features.jsonl", []
    with serving(run_dir, model_name="007", feature_log=log) as client:
        for columns in SPELLINGS.values():
            fields = {"request_id": [["a"], [b64(b"b")], [3]], "timestamp": [[1e9]] * 3, "time": [[1e9]] * 3}
            for body in both_formats(columns | fields | {"genres": [["War"]] * 3}):
                scores += scores_of(post(client, body))
        shared = ROW | {"user": [[7]], "tags": [[1]], "request_id": [["a"]], "timestamp": [[1e9]]}
        scores += scores_of(post(client, {"inputs": shared | {"genres": [["War"]]}}))
        for body in both_formats(PLAIN | {"tags": [[], [b64(b"\xff")], []], "request_id": [1, 2, 3]}):
            error = post(client, body).json()["error"]
            assert "tags" in error and "[1]" in error and "feature log cannot hold" in error
    records = [json.loads(line, parse_constant=pytest.fail) for line in log.read_text().splitlines()]
    assert model.predict(records).tolist() == pytest.approx(scores, abs=1e-6)
    assert [record["request_id"] for record in records] == ["a", "b", 3] * 2 * len(SPELLINGS) + ["a"]
    assert all(each["time"] == each["timestamp"] == 1e9 and each["genres"] == ["War"] for each in records)


def test_bytes_that_are_not_text_are_the_ids_that_training_saw(tmp_path):
    ids, features = [b"\xff\x00", b"\xfe\x00"], mt.Features(["user"], labels=["click"])
    data = mt.data.frame({"user": ids * 64, "click": [0, 1] * 64}, features=features)
    new_trainer(tmp_path, new_model(features)).fit(data)
    expected = mt.load(tmp_path).predict({"user": [*ids, "new"]}).tolist()
    values = [*map(b64, ids), "new"]
    with serving(tmp_path, model_name="007") as client:
        # The only input of a model needs no name.
        for key in "instances", "inputs":
            for tensor in values, [[value] for value in values]:
                assert scores_of(post(client, {key: tensor})) == expected
        assert scores_of(post(client, {"inputs": values[0]})) == pytest.approx(expected[:1])
    assert len(set(expected)) == 3


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"price": inf}, "not a finite"),
        ({"price": [-inf]}, "not a finite"),
        ({"user": inf}, "not exactly an integer"),
        ({"tags": [1, inf]}, "not exactly an integer"),
        ({"price": b64(b"\xff")}, "not a number"),
        ({"user": []}, "not one id"),
        ({"user": [[7]]}, "not one id"),
        ({"price": [1, 2]}, "not a single value"),
        ({"user": {"b64": "Nw==", "more": 1}}, "not one id"),
        ({"tags": ["1|2"]}, "one id, or several"),
        ({"tags": [b64(b"1|2")]}, "one id, or several"),
    ],
    ids=str,
)
def test_a_value_with_no_one_meaning_is_refused(client, fields, cause):
    (name,) = fields
    columns = {key: [value, value] for key, value in (ROW | fields).items()}
    for body, path in zip(both_formats(columns), (f"inputs.{name}[0]", f"instances[0].{name}"), strict=True):
        response = post(client, body)
        assert response.status_code == 400 and path in response.text and cause in response.text


def test_an_id_that_holds_the_delimiter_can_be_sent(client, model):
    rows = [ROW | {"tags": tags} for tags in (["1|2", None], "1|2")]
    expected = model.predict([ROW | {"tags": ["1|2"]}, ROW]).tolist()
    assert scores_of(post(client, {"instances": rows})) == expected and len(set(expected)) == 2


@pytest.mark.parametrize(
    ("value", "status", "cause"),
    [
        ("[" * 5000 + "]" * 5000, 400, "nested too deeply"),
        ("[" * 500 + "]" * 500, 400, "nested too deeply"),
        ('"\\ud800"', 400, "not JSON"),
        ("1e999", 400, "not JSON"),
        ("1" + "0" * 30, 400, "inputs.user"),
        ('{"b64": "N-w_"}', 400, "not base64"),
        (json.dumps([[1]] * 301), 413, "max_batch"),
        (json.dumps(b64(b"\xff" * 2**17)), 413, "max_body_mb"),
        (json.dumps([[b64(b"\xff" * 2**12)]]), 413, "4 times max_body_mb"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_limits_hold_for_a_body_with_tokens(client, value, status, cause):
    body = f'{{"inputs": {{"price": NaN, "tags": null, "item": {[1] * 300}, "user": {value}}}}}'
    response = post(client, body)
    assert response.status_code == status and cause in response.json()["error"]


def test_tokens_in_text_stay_text_and_plain_json_needs_no_second_parser(monkeypatch):
    assert tensor_json.loads(b'["NaN", "b64", "Infinity", NaN]') == ["NaN", "b64", "Infinity", None]
    monkeypatch.delattr(tensor_json, "json")
    assert tensor_json.loads(b'{"inputs": {"user": "NaN"}}') == {"inputs": {"user": "NaN"}}


@pytest.mark.parametrize("path", [MODEL, f"{MODEL}/versions/1", f"{MODEL}/versions/0001"])
def test_a_client_can_build_its_request_from_the_metadata(client, path):
    assert client.get(path).json() == {
        "model_version_status": [
            {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
        ]
    }
    described = client.get(f"{path}/metadata").json()
    assert described["model_spec"] == {"name": "007", "signature_name": "", "version": "1"}
    assert "optional_inputs" not in described
    signature = described["metadata"]["signature_def"]["signature_def"]["serving_default"]
    inputs = {
        name: np.ones(
            [{"-1": 2}[dim["size"]] for dim in tensor["tensor_shape"]["dim"]],
            {"DT_STRING": str, "DT_DOUBLE": float}[tensor["dtype"]],
        ).tolist()
        for name, tensor in signature["inputs"].items()
    }
    assert inputs == {"user": ["1"] * 2, "item": ["1"] * 2, "tags": [["1"] * 2] * 2, "price": [1.0] * 2}
    assert list(signature["outputs"]) == [f"prediction_{label}" for label in FEATURES.labels]
    assert len(scores_of(post(client, {"signature_name": "serving_default", "inputs": inputs}, path))) == 2


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/v1/models/monolith", "The model is 007"),
        ("/v1/models/7", "The model is 007"),
        (f"{MODEL}/labels/stable", "labels/stable"),
        (f"{MODEL}/versions/2", "newest is served, now 1"),
        (f"{MODEL}/versions/{'9' * 5000}", "newest is served, now 1"),
    ],
    ids=lambda value: value[:30],
)
def test_another_model_or_version_gets_a_404(client, path, cause):
    for response in (
        client.get(path),
        client.get(f"{path}/metadata"),
        post(client, {"instances": [ROW]}, path),
    ):
        assert response.status_code == 404 and cause in response.json()["error"]


def test_the_name_is_text_in_the_metrics_and_the_description(client):
    assert metrics_of(client)["monolith_model_info", "007"] == 1
    assert f"{MODEL}:predict" in client.get("/openapi.json").json()["paths"]
