"""Online, an example sees what has come and was known before it. So does a server that has caught up."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import monolith_torch as mt
from monolith_torch.data.kafka.history import read_history
from monolith_torch.data.kafka_dump import pin_dump
from monolith_torch.features import History, Statistic
from monolith_torch.kernels.timelines import events
from monolith_torch.streaming import dump, join
from tests.past.reference import (
    HISTORIES,
    START,
    STATISTICS,
    Replayed,
    Witness,
    assert_all_see,
    assert_sees,
    expected,
    features_of,
    random_log,
    records,
    witnessed,
)
from tests.past.two_workers import FEATURES, FILE, STREAM
from tests.serving.runs import following
from tests.streaming.topics import send


@pytest.mark.parametrize(("seed", "batch_size", "delay"), [(0, 1, 0), (1, 13, 4), (2, 64, 30)])
def test_a_stream_in_order_gives_the_same_past_as_a_file(seed, batch_size, delay):
    log, features = random_log(seed, 150).sort_values("at").assign(label_delay=delay), features_of()
    trainer = witnessed(features, batch_size=batch_size).fit(mt.data.frame(log[:51], features=features))
    trainer.fit_online(Replayed(log[51:], features), drain=True)
    assert len(dict(trainer.model.seen)) == len(log)
    assert_all_see(features, trainer.model.seen, log)


@pytest.mark.parametrize("seed", range(3))
def test_a_late_example_sees_only_what_had_come_and_happened_before_it(seed):
    # Few enough events for each key that none is dropped, or summed with another.
    log = random_log(seed, 150, users=20, seconds=9)
    features = features_of(HISTORIES, STATISTICS)
    trainer, rows = witnessed(features, batch_size=10), records(log)
    trainer.fit_online(Replayed(log, features), drain=True)
    assert len(dict(trainer.model.seen)) == len(log)
    for number, seen in trainer.model.seen:
        assert_sees(seen, expected(features, rows[number], rows[: number // 10 * 10 + 10]))


def test_a_hot_key_takes_bounded_room_and_is_read_a_little_stale_but_never_ahead():
    count = Statistic("count", key="user", kind="count", boundaries=range(1, 9000))
    ids = ["user", "row", History("recent", key="user", of=["row"], length=5)]
    features = mt.Features(ids, labels=["click"], timestamp="at", statistics=[count], delay=2000)
    rows = np.arange(8000)
    log = pd.DataFrame({"user": 1, "row": rows, "click": rows % 2, "at": START + rows})
    model, found = mt.models.LogisticRegression(features), []
    model.register_forward_pre_hook(lambda own, given: found.append(given[0].past) if own.training else None)
    trainer = mt.Trainer(model, batch_size=100, progress=False).fit_online(
        Replayed(log, features), drain=True
    )
    stale = (rows - 2000).clip(0) - np.concatenate([past.buckets["count"].ids for past in found])
    assert 0 <= stale.min() <= stale.max() < 2000 / 10
    last = np.concatenate([past.histories["recent"].ids()["recent.row"].ids for past in found[21:]])
    assert (last.reshape(-1, 5) < rows[2100:, None] - 2000).all()
    store, key = trainer._state.store, np.array([1])
    assert len(store.blobs("count.totals", key).data) <= 64 * 48
    assert len(store.blobs("recent.events", key).data) <= (events.MOST_PENDING + 26) * 24


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_server_that_has_caught_up_sees_what_the_next_example_does(tmp_path, precision):
    features, log = features_of(), random_log(3, 300).sort_values("at").assign(label_delay=3)
    trainer = witnessed(features, run_dir=tmp_path, sync_every="1h", sync_precision=precision)
    trainer.fit(mt.data.frame(log[:100], features=features))
    with following(tmp_path, model=Witness) as server:
        for stop in range(100, 300, 50):
            server.refresh()
            server.predict(log[stop : stop + 1][["row", "user", "item", "tags", "price", "at"]])
            trainer.fit_online(Replayed(log[100 : stop + 50], features), drain=True)
            number, served = server.model.seen[-1]
            assert served == dict(trainer.model.seen)[number]
    assert any(seen["recent.item"] for _, seen in server.model.seen)


def test_a_joined_label_counts_from_when_its_window_closed(tmp_path):
    log = random_log(4, 100).dropna().assign(negative_rate=1)
    requests = log.drop(columns=["click", "negative_rate"]).assign(request_id=log.row, timestamp=log["at"])
    requests.to_json(tmp_path / "requests.jsonl", orient="records", lines=True)
    clicks = requests[log.click == 1][["request_id", "timestamp"]].assign(action="click")
    clicks.to_json(tmp_path / "clicks.jsonl", orient="records", lines=True)
    logs = {"feature_log": tmp_path / "requests.jsonl", "action_log": tmp_path / "clicks.jsonl"}
    join(**logs, output=tmp_path / "examples.parquet", window=12)
    data = mt.data.files(tmp_path / "examples.parquet", features=features_of())
    in_file_order = log.set_index("row", drop=False).loc[data.to_frame().row]
    assert_all_see(features_of(delay=12), witnessed(data.features).fit(data).model.seen, in_file_order)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [5, 11])
def test_two_workers_that_are_killed_resume_to_the_same_past(tmp_path, steps):
    def run(*more):
        command = [sys.executable, "-m", "tests.past.two_workers", tmp_path, *more]
        with subprocess.Popen(command, cwd=Path(__file__).parents[2], start_new_session=True) as process:
            try:
                return process.wait(240)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                raise

    assert run(str(steps)) == -signal.SIGKILL
    assert run("0") == 0
    lines = (line for path in sorted(tmp_path.glob("*.seen")) for line in path.read_text().splitlines())
    last = {number: (step, seen) for step, number, seen in map(json.loads, lines)}
    rows = records(pd.concat([FILE, STREAM]))
    assert len(last) == len(rows)

    def arrival(row):
        """Which step has which of the stream's rows is up to the workers' pace."""
        return (last[row["row"]][0], row["row"] % 2) if row["row"] >= len(FILE) else (0, 0)

    for number, (step, seen) in last.items():
        have_come = sorted((row for row in rows if arrival(row)[0] <= step), key=arrival)
        assert_sees(seen, expected(FEATURES, rows[number], have_come))
    served = mt.load(tmp_path / "run", model=Witness)
    later = random_log(9, 40).assign(at=START + 500, row=range(1000, 1040))
    served.predict(later)
    rows.sort(key=arrival)
    for (_, seen), row in zip(served.model.seen, records(later), strict=True):
        assert_sees(seen, expected(FEATURES, row, rows))


def test_a_dump_and_then_its_topic_give_each_event_once_and_pass_over_malformed_ones(new_topic, tmp_path):
    log, url = random_log(5, 120).sort_values("at").assign(label_delay=4), new_topic(partitions=1)
    rows = [row | {"timestamp": row["at"]} for row in records(log)]
    send(url, [*rows[:30], rows[30] | {"click": 7}, *rows[30:70]])
    dump(input=url, output=tmp_path / "dump", drain=True)
    send(url, rows[70:])
    trainer, pinned = witnessed(FEATURES), pin_dump(str(tmp_path / "dump"))
    trainer.fit(read_history(pinned, FEATURES)).fit_online(url, start=pinned.position, drain=True)
    assert len(dict(trainer.model.seen)) == len(log)
    assert_all_see(FEATURES, trainer.model.seen, log)
