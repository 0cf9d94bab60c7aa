"""`join emit=early`: whatever adds up over its examples comes to what it does over the window's."""

import json
import logging
import math
import random
from collections import Counter
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import torch

import monolith_torch as mt
from monolith_torch.data.kafka.history import read_history
from monolith_torch.data.kafka_dump import pin_dump
from monolith_torch.encoding import encode
from monolith_torch.streaming import dump, join, simulate
from monolith_torch.streaming.events import Message
from monolith_torch.streaming.joiner.spec import JoinCounts, JoinSpec
from monolith_torch.streaming.joiner.timer_map import SpillStore, TimerMap
from monolith_torch.streaming.joiner.topics.time_order import TimeOrder
from monolith_torch.streaming.joiner.window import JoinProgress, WindowJoin
from monolith_torch.tasks import Tasks, evaluation
from monolith_torch.tasks.objective import Objective
from tests.serving.client import connect, metrics_of
from tests.streaming.cases import T, action, request, to_line
from tests.streaming.joiners import in_a_thread, joining, new_topics
from tests.streaming.test_window import DISORDER, NAMES, SPEC, WINDOW, make_traffic
from tests.streaming.topics import read, send
from tests.waiting import wait_until

LABELS = [
    "click",
    {"name": "buy", "given": "click"},
    {"name": "watch", "kind": "regression"},
    {"name": "long", "column": "watch", "at_least": 3},
    {"name": "stars", "kind": "multiclass", "classes": [1, 2, 3]},
]


def early_run(spec, logs, rng, store, crash_rate):
    """Read, close, spill, commit and crash in a random order. Returns what was committed."""

    def start():
        return (
            WindowJoin(spec, TimerMap(store), JoinCounts(), committed),
            TimeOrder(None),
            list(committed.needed),
        )

    committed, examples = JoinProgress(), []
    window, order, places = start()
    while committed.needed != tuple(map(len, logs)):
        side = rng.randrange(2)
        if offsets := range(len(logs[side]))[places[side] :][: rng.randint(1, 6)]:
            order.add(side, [Message(offset, None, to_line(logs[side][offset][1])) for offset in offsets])
            places[side] = offsets.stop
        are_read = [place == len(log) for place, log in zip(places, logs, strict=True)]
        for side, messages in enumerate(order.take(are_read, window.replays_until)):
            if messages:
                window.add(side, messages)
        if rng.random() < 0.3:
            window.pending.spill(rng.choice([1, 5000]))
        if not window.is_replaying:
            unread = [log[at][0] for log, at in zip(logs, window.offsets, strict=True) if at < len(log)]
            window.close(T + min(unread, default=math.inf) - DISORDER, rng.randint(1, 20))
            if rng.random() < 0.5:
                examples += [json.loads(record) for _, record in window.take().examples]
                committed = window.progress()
            if rng.random() < crash_rate:
                window.pending.clear()
                window, order, places = start()
    return examples


@pytest.mark.parametrize("crash_rate", [0, 0.3])
def test_each_request_leaves_once_and_each_revision_replaces_the_one_before(tmp_path, crash_rate):
    with closing(SpillStore(tmp_path)) as store:
        for seed in range(2):
            logs, expected, _ = make_traffic(rng := random.Random(seed))
            last = {}
            for each in early_run(
                JoinSpec(WINDOW, SPEC.labeller, emit="early"), logs, rng, store, crash_rate
            ):
                labels = [each[name] for name in NAMES]
                if before := last.get(each["request_id"]):
                    assert [each[f"replaced_{name}"] for name in NAMES] == before[1] != labels
                    assert each["label_revision"] > before[0]
                else:
                    assert (each["label_revision"], labels) == (0, [0, 0, 0, None])
                last[each["request_id"]] = each["label_revision"], labels
            assert {id: own for id, (_, own) in last.items()} == {
                each["request_id"]: [each[name] for name in NAMES] for each in expected
            }


def logs_of(count, seed=0):
    rng = random.Random(seed)
    requests = [request(f"r{n}", n, user=rng.randrange(9), item=rng.randrange(5)) for n in range(count)]
    actions = [
        action(each["request_id"], n + rng.uniform(0, 40), rng.choice(NAMES), value=rng.randint(1, 3))
        for n, each in enumerate(requests)
        for _ in range(rng.choice([0, 0, 1, 4]))
    ]
    return requests, sorted(actions, key=lambda each: each["timestamp"])


def joined_files(folder, logs, suffix="jsonl", **settings):
    paths = {name: folder / f"{name}.jsonl" for name in ("feature_log", "action_log")}
    for path, log in zip(paths.values(), logs, strict=True):
        path.write_bytes(b"\n".join(map(to_line, log)))
    for emit in ("window", "early"):
        join(**paths, output=folder / f"{emit}.{suffix}", window=60, emit=emit, **settings)
    return folder / f"window.{suffix}", folder / f"early.{suffix}"


def summed(data):
    """The gradient of the loss over all rows, and all figures, of one model that does not change."""
    torch.manual_seed(0)
    tasks = Tasks(data.features)
    outputs = torch.randn(9, tasks.width, requires_grad=True)
    scores = evaluation.Evaluation(tasks)
    for batch in data.batches(50):
        own = outputs[batch.ids["user"].ids]
        Objective(tasks)(own, batch).backward()
        scores.add(own, batch)
    return outputs.grad, pd.DataFrame(scores.compute())


def assert_same_sums(data, other):
    (gradient, figures), (wanted, wanted_figures) = summed(data), summed(other)
    torch.testing.assert_close(gradient, wanted, atol=2e-3, rtol=1e-4)
    pd.testing.assert_frame_equal(figures, wanted_figures)


@pytest.mark.parametrize(
    ("labels", "rate", "suffix"),
    [(["click"], 1, "csv"), (["click"], 0.25, "jsonl"), (LABELS, 1, "jsonl"), (LABELS, 0.25, "parquet")],
)
def test_the_loss_and_the_metrics_are_those_of_the_window(tmp_path, labels, rate, suffix):
    paths = joined_files(tmp_path, logs_of(400), suffix, labels=labels, negative_rate=rate)
    window, early = (mt.data.files(path, ids=["user"], labels=labels, group="item") for path in paths)
    assert len(early) > len(window)
    assert_same_sums(early, window)
    assert_same_sums(early.shuffled(), window)


def test_a_weight_that_actions_fill_is_revised_too(tmp_path):
    paths = joined_files(tmp_path, logs_of(400), labels=LABELS, no_action={"watch": 1})
    window, early = (mt.data.files(path, ids=["user"], labels=["click"], weight="watch") for path in paths)
    assert_same_sums(early, window)


def test_an_id_that_comes_again_later_is_another_request(tmp_path):
    frames = [
        pd.read_json(path, lines=True, convert_dates=False) for path in joined_files(tmp_path, logs_of(200))
    ]
    twice = (pd.concat([each, each.assign(timestamp=each.timestamp + 9999, user=0)]) for each in frames)
    assert_same_sums(
        *(mt.data.frame(each, ids=["user"], labels=["click"], timestamp="timestamp") for each in twice)
    )


def test_a_stream_may_begin_with_a_revision(tmp_path):
    log = pd.read_json(joined_files(tmp_path, logs_of(60), labels=LABELS)[1], lines=True, convert_dates=False)
    data = mt.data.frame(log.sort_values("label_revision", ascending=False), ids=["user"], labels=LABELS)
    trainer = mt.Trainer(mt.models.DeepFM(data.features), batch_size=1, progress=False).fit(data)
    assert np.isfinite(trainer.evaluate(data)["watch"]["rmse"])


def test_the_running_figures_forget_closed_requests(tmp_path):
    requests, actions = logs_of(1000)
    path = joined_files(tmp_path, (requests, [each for each in actions if each["timestamp"] < T + 500]))[1]
    data = mt.data.files(path, ids=["user"], labels=["click"], timestamp="timestamp")
    running = evaluation.Evaluation.running(Tasks(data.features))
    for batch in data.batches(100):
        running.add(torch.full((len(batch), 1), -9.0), batch)
        figures = running.compute()["click"]
    assert figures["logloss"] < 0.001


def test_splits_and_samples_take_whole_requests(tmp_path):
    window, early = (
        mt.data.files(path, ids=["user", "request_id"], labels=["click"])
        for path in joined_files(tmp_path, logs_of(400))
    )
    first, second = (set(part.to_frame().request_id) for part in early.split_randomly(0.5))
    assert len(first & second) <= 1
    assert_same_sums(early.split_last("request_id")[1], window)
    sampled = mt.data.files(
        joined_files(tmp_path, logs_of(400), "csv", negative_rate=0.25)[0], features=window.features
    )
    assert_same_sums(early.sample_negatives(0.25), sampled)
    trainer = mt.Trainer(mt.models.DeepFM(early.features), progress=False).fit(early)
    by_user = [
        trainer.evaluate(data, by="user").to_frame().drop(columns="examples") for data in (early, window)
    ]
    pd.testing.assert_frame_equal(*by_user, atol=1e-5)
    with pytest.raises(mt.InputError, match="emit=early"):
        encode(early, tmp_path / "encoded")


def test_past_their_limit_a_sample_of_requests_stands_for_all(tmp_path, monkeypatch):
    paths = joined_files(tmp_path, logs_of(3000))
    window, early = (mt.data.files(path, ids=["user"], labels=["click"]) for path in paths)
    monkeypatch.setattr(evaluation, "_MOST_REQUESTS", 1500)
    monkeypatch.setattr(evaluation, "_FOLD_BATCHES", 3)
    figures, wanted = summed(early)[1].click, summed(window)[1].click
    assert 0 < abs(figures.logloss / wanted.logloss - 1) < 0.05


def test_a_topic_is_joined_at_once_and_its_dump_trains_rightly(tmp_path, new_topic, caplog):
    caplog.set_level(logging.INFO, "monolith_torch")
    urls, (requests, actions) = new_topics(new_topic), logs_of(300)
    settings = {"emit": "early", "labels": LABELS, "negative_rate": 0.5}

    def scraped():
        with connect(caplog.text.rpartition("Metrics are at ")[2].partition("/metrics")[0]) as client:
            return {name: value for (name, *_), value in metrics_of(client).items()}

    send(urls.feature_log, requests[:100])
    with joining(urls, **settings, metrics_port=0):
        assert {each["click"] for each in wait_until(lambda: read(urls.output))} == {0}
        send(urls.action_log, [action("r0", 5)])
        wait_until(lambda: read(urls.output)[-1]["click"])
        wait_until(lambda: scraped()["monolith_join_positives_total"] == 1)
        assert (scraped()["monolith_join_waiting_records"], scraped()["monolith_join_lag_records"]) == (
            100,
            0,
        )
    for other in ({"emit": "window"}, {"negative_rate": 1}):
        with pytest.raises(mt.InputError, match=r"joined with emit=early negative_rate=0\.5"):
            join(**vars(urls), **settings | other, drain=True)
    send(urls.feature_log, requests[100:])
    send(urls.action_log, actions)
    join(**vars(urls), **settings, drain=True)
    with in_a_thread(dump, input=urls.output, output=tmp_path / "dump", interval=0.1, metrics_port=0):
        wait_until(lambda: caplog.text.count("Metrics are at") == 2)
        wait_until(lambda: scraped()["monolith_dump_records_total"] == len(read(urls.output)))
        assert T + 200 < scraped()["monolith_dump_event_time_seconds"] < T + 300
    path, _ = joined_files(
        tmp_path, (requests, [action("r0", 5), *actions]), labels=LABELS, negative_rate=0.5
    )
    window = mt.data.files(path, ids=["user"], labels=LABELS)
    assert_same_sums(read_history(pin_dump(str(tmp_path / "dump")), window.features), window)


@pytest.mark.slow
def test_a_joiner_that_catches_up_keeps_to_the_order_of_time(new_topic):
    urls, data = new_topics(new_topic), mt.data.synthetic(60_000, days=0.25)
    simulate(data=data, feature_log=urls.feature_log, action_log=urls.action_log, delay="30m")
    join(**vars(urls), emit="early", drain=True)
    examples = pd.DataFrame(read(urls.output))
    assert Counter(examples.click) == {0: 60_000, 1: data.to_frame().click.sum()}
    assert examples.click[10_000:-10_000].rolling(1000).mean().dropna().between(0.12, 0.28).all()


@pytest.mark.parametrize("rate", [1, 0.3])
def test_a_replay_with_late_labels_trains_on_what_has_left_by_then(tmp_path, rate):
    class Notes(mt.callbacks.Callback):
        def on_step(self, trainer, step):
            batch = step.batch
            seen.append(np.column_stack([batch.timestamps, batch.labels[:, 0], [len(slices)] * len(batch)]))

        def on_metrics(self, trainer, figures):
            slices.extend(name for name in figures if name == "online/logloss")

    data = mt.data.synthetic(4000, days=0.25).sample_negatives(rate)
    starts = np.array([part.to_frame().timestamp[0] for part in data.slices(12)] + [np.inf])
    for emit in ("window", "early"):
        seen, slices = [], []
        trainer = mt.Trainer(mt.models.DeepFM(data.features), callbacks=[Notes()], progress=False)
        trainer.replay(data, 12, label_delay="30m", emit=emit)
        times, clicks, numbers = np.concatenate(seen).T
        began, ended = starts[numbers.astype(int) - 1], starts[numbers.astype(int)]
        least, most = (3600, 3600) if emit == "window" else (0, 1800 * clicks)
        assert ((times + least <= ended) & (times + most >= began)).all()
        assert clicks.sum() == data.to_frame().click.sum()
        assert (clicks == 0).sum() == pytest.approx(
            len(data) - clicks.sum() * (1 - rate * (emit == "early")), rel=0.05
        )
    with pytest.raises(mt.InputError, match="need a label_delay"):
        trainer.replay(data, emit="early")


def test_a_stopped_replay_with_late_labels_ends_as_one_that_was_not(tmp_path):
    class Stop(mt.callbacks.Callback):
        def on_step(self, trainer, step):
            if step.number == 9:
                trainer.stop.set()

    def replay(name, callbacks=()):
        torch.manual_seed(0)
        options = {"run_dir": tmp_path / name, "resume": True, "batch_size": 100, "callbacks": callbacks}
        return mt.Trainer(mt.models.DeepFM(data.features), **options).replay(
            data, 5, label_delay="30m", emit="early"
        )

    data = mt.data.synthetic(2000, days=0.25)
    assert len(replay("stopped", [Stop()]).slices) < 5
    assert replay("stopped").metrics == replay("whole").metrics


@pytest.mark.parametrize("labels", [["click"], LABELS])
def test_predictions_are_unbiased_from_the_start_of_a_slow_stream(tmp_path, labels):
    window, early = (
        mt.data.files(path, ids=["user"], labels=labels)
        for path in joined_files(tmp_path, logs_of(2500), labels=labels, negative_rate=0.5)
    )
    trainer = mt.Trainer(mt.models.DeepFM(early.features), batch_size=16, progress=False).fit(early)
    figures = trainer.evaluate(window)
    assert figures.get("click", figures)["calibration"] == pytest.approx(1, abs=0.12)
    if "watch" in figures:
        truth = window.to_frame()
        mean = np.average(truth.watch, weights=np.where(truth.click.eq(1) | truth.long.eq(1), 1, 2))
        trainer.save(tmp_path / "run")
        assert mt.load(tmp_path / "run").predict_by_label(truth)["watch"].mean() == pytest.approx(
            mean, rel=0.25
        )
