"""Actions with values, from a data set through the stream jobs to training."""

import random

import numpy as np
import pandas as pd
import pytest

import monolith_torch as mt
from monolith_torch.errors import InputError
from monolith_torch.features import Label
from monolith_torch.streaming import dump, join, simulate
from tests.streaming import cases, value_cases
from tests.streaming.cases import read_lines, write_lines
from tests.streaming.jobs import call
from tests.streaming.joiners import new_topics
from tests.streaming.topics import read, send

LABELS = [
    "click",
    Label("shared"),
    Label("bought", column="event", one_of=["buy"], given="click"),
    Label("amount", kind="regression", given="bought"),
    Label("watch", kind="regression"),
    Label("long", column="watch", at_least=30),
    Label("mood", kind="multiclass", classes=["sad", "none", "glad"], given="click"),
]
FEATURES = mt.Features(["user"], labels=LABELS, timestamp="ts", weight="w")


def make_log(rows):
    """Odd users watch and pay more. Each optional label is missing here and there."""
    rng = np.random.default_rng(0)
    user = rng.integers(0, 10, rows)
    click = rng.random(rows) < 0.2
    log = pd.DataFrame(
        {
            "shared": (rng.random(rows) < 0.05).astype(float),
            "event": rng.choice(["view", "buy"], rows),
            "amount": 5 + 10 * (user % 2) + rng.normal(size=rows),
            "watch": (rng.random(rows) < 0.5) * rng.exponential(5 + 10 * (user % 2)),
            "mood": np.where(click, rng.choice(["sad", "none", "glad"], rows), "-"),
        }
    )
    log = log.mask(rng.random(log.shape) < 0.1)
    return log.assign(user=user, click=click, ts=cases.T + np.arange(rows) / 10, w=rng.uniform(1, 2, rows))


def batch_of(data):
    return mt.Batch.from_arrow(data.features, next(data.in_time_order().read(len(data))).examples)


def assert_same_examples(path, data):
    ours, theirs = batch_of(mt.data.files(path, features=FEATURES)), batch_of(data)
    np.testing.assert_array_equal(ours.labels, theirs.labels)
    np.testing.assert_array_equal(ours.weights, theirs.weights)


@pytest.fixture
def logs(tmp_path):
    return {"feature_log": tmp_path / "features.jsonl", "action_log": tmp_path / "actions.jsonl"}


@pytest.mark.parametrize("memory_mb", [256, 0.001])
def test_the_cases_over_files_in_any_order(logs, tmp_path, memory_mb):
    outputs = {"output": tmp_path / "examples.jsonl", "dead_letter": tmp_path / "dead.jsonl"}
    for seed in range(3):
        for side, path in zip(("features", "actions"), logs.values(), strict=True):
            records = cases.records(side, value_cases.CASES)
            write_lines(path, random.Random(seed).sample(records, len(records)))
        counts = join(**logs, **outputs, **value_cases.SETTINGS, memory_mb=memory_mb)
        cases.check(*map(read_lines, outputs.values()), value_cases.CASES)
        assert (counts.positives, counts.duplicates) == (4, 4)


def test_the_cases_over_topics(new_topic):
    urls = new_topics(new_topic, 2)
    send(urls.feature_log, cases.records("features", value_cases.CASES))
    send(urls.action_log, cases.records("actions", value_cases.CASES))
    join(**vars(urls), **value_cases.SETTINGS, grace="1h", drain=True)
    cases.check(read(urls.output), read(urls.dead_letter), value_cases.CASES)


def test_the_command_takes_labels_and_values_from_a_csv_log(logs, tmp_path):
    write_lines(logs["feature_log"], [cases.request(id) for id in "abc"])
    rows = ["a,click,,", "a,stars,2,", "a,stars,5,", "b,click,,", "b,watch,,true", "c,watch,1.5,"]
    lines = [f"{cases.T + second},{row}\n" for second, row in enumerate(rows)]
    (tmp_path / "actions.csv").write_text("timestamp,request_id,action,Value,Missing\n" + "".join(lines))
    settings = logs | {"action_log": tmp_path / "actions.csv", "output": tmp_path / "examples.csv"}
    settings["labels"] = "[click,{name:stars,kind:regression},{name:watch,kind:regression}]"
    call("join", settings | {"combine": "{stars:max}", "no_action.stars": None})
    assert (tmp_path / "examples.csv").read_text().splitlines() == [
        "request_id,timestamp,click,stars,watch,negative_rate,label_delay",
        f"a,{cases.T},1,5,0,1,3600",
        f"b,{cases.T},1,,,1,3600",
        f"c,{cases.T},0,,1.5,1,3600",
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"combine": {"click": "sum"}}, "combine names 'click', and the actions with a value are"),
        ({"combine": {"watch": "mean"}}, "combine.watch=mean must be sum or max or last"),
        ({"combine": {"mood": "sum"}}, "combine.mood=sum must be last"),
        ({"no_action": {"mood": "angry"}}, "no_action.mood: .*'angry' is not among the classes"),
        ({"no_action": {"watch": "none"}}, "no_action.watch: 'watch' needs a value"),
        ({"labels": [Label("m", kind="multiclass", classes=[1, 2], optional=False)]}, "no_action.m must be"),
        ({"labels": [Label("at", column="timestamp", at_least=1)]}, "name each action"),
        ({"labels": [Label("watch", kind="regression")], "negative_rate": 0.5}, "no label is binary"),
        ({"labels": [Label("buy", given="click")]}, "must name a binary label"),
    ],
)
def test_wrong_settings_are_named(logs, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        join(**logs, output=tmp_path / "examples.jsonl", **{"labels": LABELS} | change)


@pytest.mark.parametrize("name", ["examples.parquet", "examples.jsonl", "examples.csv"])
def test_joined_traffic_has_the_labels_of_the_data_set(logs, tmp_path, name):
    data = mt.data.frame(make_log(600), features=FEATURES)
    simulate(data=data, **logs)
    assert read_lines(logs["feature_log"])[0].keys() == {"request_id", "timestamp", "ts", "user", "w"}
    counts = join(**logs, output=tmp_path / name, labels=LABELS)
    assert counts.malformed == 0
    assert_same_examples(tmp_path / name, data)


def test_the_weights_of_training_undo_sampling(logs, tmp_path):
    data, tasks = mt.data.frame(make_log(20_000), features=FEATURES), mt.tasks.Tasks(FEATURES)
    simulate(data=data, **logs)
    counts = join(**logs, output=tmp_path / "examples.parquet", labels=LABELS, negative_rate=0.25)
    whole, sampled = batch_of(data), batch_of(mt.data.files(tmp_path / "examples.parquet", features=FEATURES))
    assert (tasks.example_weights(sampled) == sampled.weights).sum() == counts.positives < len(sampled) / 1.5

    def totals(batch):
        """Of each label, and of the rows that have it."""
        weights = tasks.example_weights(batch)
        return np.array([weights @ batch.labels.nan_to_num(), weights @ batch.labels.isfinite().float()])

    np.testing.assert_allclose(totals(sampled), totals(whole), rtol=0.04)


@pytest.mark.slow
def test_topics_give_the_labels_to_a_dump_and_to_an_online_pass(new_topic, tmp_path):
    urls, data = new_topics(new_topic, 2), mt.data.frame(log := make_log(8000), features=FEATURES)
    simulate(data=data, feature_log=urls.feature_log, action_log=urls.action_log)
    join(**vars(urls), labels=LABELS, window="1m", drain=True)
    dump(input=urls.output, output=tmp_path / "dump", max_records=3000, drain=True)
    assert_same_examples(tmp_path / "dump", data)

    trainer = mt.Trainer(mt.models.DeepFM(FEATURES), batch_size=32, progress=False)
    trainer.fit_online(urls.output, drain=True).save(tmp_path / "run")
    predicted = mt.load(tmp_path / "run").predict_by_label({"user": [0, 1]})
    np.testing.assert_allclose(predicted["amount"], [5, 15], atol=2.5)
    np.testing.assert_allclose(predicted["watch"], log.groupby(log.user % 2).watch.mean(), atol=2.5)
