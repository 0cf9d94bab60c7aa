import json
import socket
import urllib.error
import urllib.request

import numpy as np
import pytest

import monolith_torch as mt
from tests.serving.client import PREDICT, metrics_of, serving, step_of
from tests.serving.runs import FEATURES, PROBE, clicks, new_model, new_trainer, predictions_of
from tests.waiting import wait_until

ROW = {"user": 7, "item": 50, "tags": [1, 2], "price": 3.0}


@pytest.fixture(scope="module")
def client(run_dir):
    with serving(run_dir, max_body_mb=0.5, max_batch=300) as client:
        yield client


def test_both_shapes_give_the_predictions_of_the_saved_model(client, run_dir):
    expected = mt.load(run_dir).predict(PROBE)
    by_column = client.post(PREDICT, json={"inputs": PROBE}).json()
    rows = [
        ROW | {"user": str(user), "item": item} for user, item in zip(*list(PROBE.values())[:2], strict=True)
    ]
    by_row = client.post(PREDICT, json={"instances": rows, "signature_name": "serving_default"}).json()
    assert by_column.keys() == {"outputs", "version"} and by_row.keys() == {"predictions", "version"}
    np.testing.assert_array_equal(np.float32(by_column["outputs"]), expected)
    np.testing.assert_array_equal(np.float32(by_row["predictions"]), expected)
    assert len(set(expected)) > 50


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ({"instances": []}, 0),
        ({"inputs": ROW | {"item": [], "tags": None}}, 0),
        ({"inputs": ROW | {"tags": "1|2"}}, 1),
        ({"inputs": ROW | {"tags": [[1, 2]], "unread": [1, 2, 3]}}, 3),
        ({"inputs": ROW | {"item": [2**64 - 1, -5, "né"], "tags": [[1], [], None]}}, 3),
        ({"instances": [dict.fromkeys(ROW), ROW | {"price": "4.5", "unread": {"a": []}}]}, 2),
    ],
)
def test_every_row_gets_one_probability(client, body, rows):
    (scores, _) = client.post(PREDICT, json=body).raise_for_status().json().values()
    assert len(scores) == rows and all(0 < score < 1 for score in scores)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"", "not JSON"),
        (b'{"instances": [{"price": nan}]}', "not JSON"),
        (b'{"inputs": {"user": "\xff"}}', "not JSON"),
        (b"[" * 5000 + b"]" * 5000, "not JSON"),
        ([ROW], '"instances" or "inputs"'),
        ({"instances": [ROW], "inputs": ROW}, '"instances" or "inputs"'),
        ({"instances": [ROW], "user": 7}, "'user'"),
        ({"instances": ROW}, "instances must be a list"),
        ({"instances": [ROW, 7]}, "instances[1] must be an object"),
        ({"instances": [ROW, {"user": 7}]}, "instances[1].item is absent"),
        ({"instances": [ROW, ROW | {"price": "cheap"}]}, "instances[1].price"),
        ({"instances": [ROW | {"price": 1e300}]}, "instances[0].price"),
        ({"instances": [ROW | {"price": [1, 2]}]}, "instances[0].price"),
        ({"instances": [ROW | {"user": 1.5}]}, "instances[0].user"),
        ({"instances": [ROW | {"user": 10**30}]}, "instances[0].user"),
        ({"instances": [ROW | {"user": [1, 2]}]}, "instances[0].user"),
        ({"instances": [ROW | {"user": {"id": 1}}]}, "instances[0].user"),
        ({"instances": [ROW, ROW | {"tags": [[1]]}]}, "instances[1].tags"),
        ({"inputs": [ROW]}, "inputs must be an object"),
        ({"inputs": {"user": 7}}, "inputs.item is absent"),
        ({"inputs": ROW | {"item": [1, 2, 3]}}, "inputs.tags has 2 values, and inputs.item has 3"),
        ({"inputs": ROW | {"price": [1, "cheap"]}}, "inputs.price[1]"),
        ({"inputs": ROW | {"price": "cheap"}}, "inputs.price:"),
        ({"inputs": ROW | {"user": {"id": 1}}}, "inputs.user:"),
        ({"inputs": ROW | {"user": [[1, 2]]}}, "inputs.user is a list of lists"),
        (b'{"inputs": {"user": ' + b"[" * 900 + b"]" * 900 + b"}}", "inputs.user is nested"),
        (
            b'{"instances": [{"item":1,"tags":1,"price":1,"user": ' + b"[" * 1015 + b"]" * 1015 + b"}]}",
            "user",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_request_gets_a_400_that_names_the_field(client, body, named):
    response = client.post(PREDICT, content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == 400 and named in response.json()["error"]


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ({"instances": [ROW] * 301}, "max_batch"),
        ({"inputs": ROW | {"tags": None, "item": list(range(301))}}, "max_batch"),
        ({"instances": [ROW | {"user": "u" * 2**19}]}, "max_body_mb"),
        ({"inputs": ROW | {"tags": [list(range(9000))], "item": list(range(300))}}, "4 times max_body_mb"),
    ],
    ids=["instances", "inputs", "body", "spread"],
)
def test_a_request_past_a_limit_gets_a_413(client, body, limit):
    response = client.post(PREDICT, json=body)
    assert response.status_code == 413 and limit in response.json()["error"]
    assert client.post(PREDICT, json={"instances": [ROW] * 300}).status_code == 200


def test_a_large_body_is_refused_however_it_is_sent(client):
    assert client.post(PREDICT, content=(b" " * 2**16 for _ in range(100))).status_code == 413
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=60) as unsent:
        unsent.sendall(f"POST {PREDICT} HTTP/1.1\r\nHost: x\r\nContent-Length: {2**40}\r\n\r\n".encode())
        assert unsent.recv(12) == b"HTTP/1.1 413"
    # This client reads only once it has sent everything, and asks to close the connection.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="413"):
        opener.open(f"{client.base_url}{PREDICT}", b" " * 2**24)


def test_metrics_count_requests_and_unknown_ids(run_dir):
    with serving(run_dir) as client:
        for _ in range(2):
            client.post(PREDICT, json={"inputs": ROW | {"user": ["new", "newer", 7], "tags": None}})
        client.post(PREDICT, content="{")
        metrics = metrics_of(client)
    assert metrics["monolith_request_seconds_count", "200"] == 2
    assert metrics["monolith_request_seconds_count", "400"] == 1
    assert (metrics["monolith_ids_total", "user"], metrics["monolith_unknown_ids_total", "user"]) == (6, 4)
    assert (metrics["monolith_model_version",], metrics["monolith_model_step",]) == (1, 2)
    assert 0.5 <= metrics["monolith_unknown_id_share",] <= 0.75
    assert 0 < metrics["monolith_staleness_seconds",] < 3600


def test_the_routes_are_described(client):
    described = client.get("/openapi.json").json()["paths"]
    models = ("/v1/models/monolith", "/v1/models/monolith/versions/{version}")
    routes = {model + route for model in models for route in ("", "/metadata", ":predict", ":recommend")}
    assert described.keys() == {*routes, "/healthz", "/metrics"}
    assert " ".join(described[PREDICT]["post"]["responses"]) == "200 400 401 404 408 413 500 503"
    assert "openapi.json" in client.get("/docs").text
    assert client.get("/other").json() == {"error": "Not Found"}


def test_a_token_guards_all_but_health_and_status(run_dir):
    with serving(run_dir, token="s3cret") as client:
        for header, status in [
            (b"", 401),
            (b"Bearer s3cre\xff", 401),
            (b"s3cret", 401),
            (b"Bearer s3cret", 200),
        ]:
            headers = {"Authorization": header}
            assert client.post(PREDICT, json={"instances": [ROW]}, headers=headers).status_code == status
            assert client.get("/metrics", headers=headers).status_code == status
            assert client.get("/v1/models/monolith/metadata", headers=headers).status_code == status
        assert client.get("/healthz").status_code == client.get("/v1/models/monolith").status_code == 200


def test_it_waits_for_a_run_and_follows_it_with_several_labels(tmp_path):
    features = mt.Features(FEATURES.ids, FEATURES.numbers, ["click", "buy"], "time")
    with serving(tmp_path) as client:
        assert (
            client.get("/healthz").status_code
            == client.get("/v1/models/monolith").status_code
            == client.get("/v1/models/monolith/metadata").status_code
            == client.post(PREDICT, json={"inputs": ROW}).status_code
            == 503
        )
        trainer = new_trainer(tmp_path, new_model(features))
        for part in range(2):
            trainer.fit(clicks(part, features=features))
            wait_until(lambda part=part: step_of(client) == 2 * part + 2)
            outputs = client.post(PREDICT, json={"inputs": PROBE}).json()["outputs"]
            assert list(outputs) == ["prediction_click", "prediction_buy"]
            np.testing.assert_array_equal(np.float32(list(outputs.values())).T, predictions_of(trainer))
        (row,) = client.post(PREDICT, json={"instances": [ROW]}).json()["predictions"]
        assert np.float32([row["prediction_click"], row["prediction_buy"]]).tolist() == (
            predictions_of(trainer, [ROW])[0].tolist()
        )


def test_a_port_in_use_is_named(client, run_dir):
    with pytest.raises(mt.InputError, match=f"port={client.base_url.port} cannot"):
        serving(run_dir, port=client.base_url.port).__enter__()
