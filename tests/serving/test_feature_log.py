import json
import threading
import time
from contextlib import closing

import pytest

from monolith_torch.errors import InputError
from monolith_torch.serving.http import feature_log
from monolith_torch.serving.http.limits import RequestLimits
from monolith_torch.serving.http.query import Query
from monolith_torch.streaming import join
from tests.serving.client import PREDICT, metrics_of, serving
from tests.serving.runs import FEATURES, clicks, new_trainer
from tests.streaming.topics import read
from tests.waiting import wait_until

ROW = {"user": 2**64 - 1, "item": "0196", "tags": [1, 2], "price": 3.5}


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    new_trainer(folder).fit(clicks(0))
    return folder


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_what_is_logged_joins_into_examples_for_the_same_model(run_dir, tmp_path):
    logs, started = {name: tmp_path / f"{name}.jsonl" for name in ("feature_log", "action_log")}, time.time()
    with serving(run_dir, feature_log=logs["feature_log"]) as client:
        client.post(PREDICT, json={"instances": [ROW, ROW | {"request_id": "a", "timestamp": started}]})
        client.post(PREDICT, json={"inputs": ROW | {"tags": [[1, 2]], "request_id": ["b", None, 3]}})
        client.post(PREDICT, json={"instances": [ROW | {"request_id": "refused", "price": "cheap"}]})
        wait_until(lambda: metrics_of(client)["monolith_logged_records_total",] == 3)
    records = lines_of(logs["feature_log"])
    assert [record["request_id"] for record in records] == ["a", "b", 3]
    assert all(record.items() >= ROW.items() and record["time"] == record["timestamp"] for record in records)
    assert started == records[0]["timestamp"] < records[1]["timestamp"] < time.time()

    logs["action_log"].write_text(
        json.dumps({"request_id": "b", "timestamp": time.time(), "action": "click"})
    )
    join(**logs, output=tmp_path / "examples.jsonl")
    examples = lines_of(tmp_path / "examples.jsonl")
    assert {str(each["request_id"]): each["click"] for each in examples} == {"a": 0, "b": 1, "3": 0}
    assert FEATURES.encode(FEATURES.tabulate(examples))["user"].to_pylist() == [[-1]] * 3


def test_a_record_that_the_joiner_could_not_use_is_refused(run_dir, tmp_path):
    cases = {
        "instances[0].request_id": [{"instances": [ROW | {"request_id": id}]} for id in ("", 1.5, "r" * 257)],
        "instances[0].timestamp": [
            {"instances": [ROW | {"request_id": "r", "timestamp": at}]} for at in ("noon", [1, 2], 4e9)
        ],
        "inputs.request_id must identify one impression": [{"inputs": ROW | {"request_id": "r"}}],
    }
    with serving(run_dir, feature_log=tmp_path / "features.jsonl") as client:
        for named, bodies in cases.items():
            for body in bodies:
                response = client.post(PREDICT, json=body)
                assert response.status_code == 400 and named in response.json()["error"]
    assert lines_of(tmp_path / "features.jsonl") == []


@pytest.mark.slow
def test_the_log_goes_on_after_a_record_that_the_broker_rejects(run_dir, new_topic, caplog):
    url = new_topic(configs={"max.message.bytes": "1000"})
    with serving(run_dir, feature_log=url) as client:
        client.post(PREDICT, json={"instances": [ROW | {"request_id": "large", "item": "x" * 2000}]})
        wait_until(lambda: "MessageSizeTooLarge" in caplog.text)
        client.post(PREDICT, json={"instances": [ROW | {"request_id": "small"}]})
    assert [record["request_id"] for record in read(url)] == ["small"]


class StuckSink:
    def __init__(self):
        self.may_fail = threading.Event()

    def write(self, record, key):
        self.may_fail.wait()
        raise InputError("the broker is away")

    def flush(self):
        pass

    close = flush


def test_an_outage_drops_and_counts_records_in_bounded_memory(monkeypatch, caplog):
    body, sink = json.dumps({"instances": [ROW | {"request_id": "r"}]}).encode(), StuckSink()
    monkeypatch.setattr(feature_log, "_MOST_WAITING_BYTES", 10 * len(body) - 1)
    with closing(feature_log.FeatureLog(sink)) as log:
        for _ in range(100):
            log.add(Query.parse(body, RequestLimits(1000, 10)), None)
        assert log.dropped == 90
        sink.may_fail.set()
    assert (log.written, log.dropped) == (0, 100) and len(caplog.records) == 7
