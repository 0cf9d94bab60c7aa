import threading
import time

import pandas as pd
import pytest

import monolith_torch as mt
from monolith_torch.errors import InputError
from monolith_torch.streaming import join, simulate
from tests.streaming.cases import read_lines
from tests.streaming.topics import read_messages
from tests.waiting import wait_until


@pytest.fixture
def logs(tmp_path):
    return {"feature_log": tmp_path / "features.jsonl", "action_log": tmp_path / "actions.jsonl"}


def encoded(data):
    return next(data.read(len(data))).examples


def test_joined_traffic_is_the_data_set_again(logs, tmp_path):
    data = mt.data.synthetic(3000, days=0.01)
    counts = simulate(data=data, **logs)
    features, actions = map(read_lines, logs.values())
    assert (counts.requests, counts.actions) == (len(features), len(actions))
    assert "click" not in features[0]
    times, shown = [a["timestamp"] for a in actions], {r["request_id"]: r["timestamp"] for r in features}
    assert times != sorted(times)
    delays = [action["timestamp"] - shown[action["request_id"]] for action in actions]
    assert 0 <= min(delays) < 1 and 20 < max(delays) <= 30

    join(**logs, output=tmp_path / "examples.parquet", window="30s")
    assert encoded(mt.data.files(tmp_path / "examples.parquet", features=data.features)) == encoded(data)


def test_rows_are_played_in_time_order_with_an_action_for_each_label(logs, tmp_path):
    rows = {"user": ["a", None, "c"], "ts": [30, 10, 20], "like": [1, 0, 1], "buy": [1, 0, 0]}
    data = mt.data.frame(pd.DataFrame(rows), ids=["user"], labels=["like", "buy"], timestamp="ts")
    simulate(data=data, **logs)
    join(**logs, output=tmp_path / "examples", labels=["like", "buy"])
    assert encoded(mt.data.files(tmp_path / "examples", features=data.features)) == encoded(
        data.in_time_order()
    )
    with pytest.raises(InputError, match="one name for each of the labels"):
        simulate(data=data, **logs, actions=["click"])


def test_criteo_gets_a_clock_and_its_label_is_a_click(logs, real_data):
    counts = simulate(data=mt.data.criteo(real_data / "criteo" / "deepctr-200.txt"), **logs)
    joined = join(**logs, output=logs["feature_log"].with_name("examples.jsonl"))
    assert (joined.examples, joined.positives) == (200, counts.actions)
    assert counts.actions == pd.read_csv(real_data / "criteo" / "deepctr-200.txt")["label"].sum()


def test_a_paced_run_keeps_its_keys_and_ends_whole_when_stopped(new_topic):
    rows = pd.DataFrame({"user": range(3), "ts": [0, 1, 1e6], "click": 1})
    data = mt.data.frame(rows, ids=["user"], labels=["click"], timestamp="ts")
    logs, stop = {"feature_log": new_topic(partitions=2), "action_log": new_topic()}, threading.Event()

    def stop_after_two():
        wait_until(lambda: len(read_messages(logs["feature_log"])) == 2)
        stop.set()

    threading.Thread(target=stop_after_two).start()
    started = time.monotonic()
    counts = simulate(data=data, **logs, delay="1h", speed=4, stop=stop)
    assert time.monotonic() - started >= 0.25
    assert (counts.requests, counts.actions) == (2, 2)
    assert [sorted(m.key for m in read_messages(url)) for url in logs.values()] == [[b"0-0", b"0-1"]] * 2
