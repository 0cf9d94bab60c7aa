"""`train` with schedule=online and schedule=passes."""

import json
import math
import shutil

import pytest
from kafka import KafkaAdminClient, TopicPartition

import monolith_torch as mt
from monolith_torch.features import Bag
from monolith_torch.streaming import dump
from tests.streaming.jobs import call
from tests.streaming.tally import check_trained_once, examples, metrics_of, tallying
from tests.streaming.topics import committed, send, split


@pytest.fixture
def url(new_topic):
    return new_topic("examples", 3)


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(url, run_dir):
    def train(settings=None):
        online = {"schedule": "online", "schedule.stream": url, "schedule.drain": True, "schedule.wait": 0.02}
        call("train", tallying(run_dir) | online | (settings or {}))

    return train


def write(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_with_no_history_each_batch_is_scored_and_only_then_trained_on(url, run_dir, train):
    send(url, [b"{", *examples(range(120)), {"request_id": "bad", "click": 2}])
    train()
    check_trained_once(run_dir, examples(range(120)))
    # After its step, an example would be ranked perfectly.
    online = metrics_of(run_dir)["online"]
    assert [online[name] for name in ("auc", "logloss", "lag")] == pytest.approx([0.5, math.log(2), 0])
    assert sum(committed(url, "monolith-train", number) for number in range(3)) == 122


def test_the_topic_goes_on_where_the_dump_ends_and_a_resumed_run_needs_the_dump_no_more(
    url, run_dir, train, tmp_path
):
    folder = tmp_path / "dump"
    send(url, examples(range(130)))
    dump(input=url, output=folder, drain=True)
    send(url, examples(range(130, 200)))
    train({"data.path": folder})
    check_trained_once(run_dir, examples(range(200)))

    send(url, examples(range(200, 230)))
    dump(input=url, output=folder, drain=True)
    train({"data.path": folder, "resume": True})
    shutil.rmtree(folder)
    send(url, examples(range(230, 240)))
    train({"data.path": folder, "resume": True})
    check_trained_once(run_dir, examples(range(240)))


@pytest.mark.parametrize("more", [{}, {"schedule.shuffle": True}])
def test_a_record_fares_in_the_dump_as_on_the_topic(url, run_dir, train, tmp_path, capsys, more):
    """Its first files lack a feature that came later, and hold records that the features cannot read."""
    early, late = (
        examples(range(60)),
        [record | {"tags": [], "price": 0} for record in examples(range(60, 99))],
    )
    bad = [{"request_id": "a", "timestamp": 9}, late[0] | {"price": "dear"}, late[1] | {"click": 7}]
    for records in [*early, bad[0]], [*bad[1:], *late]:
        send(url, records)
        dump(input=url, output=tmp_path / "dump", drain=True)
    train({"data.path": tmp_path / "dump", "data.ids": "[request_id,tags]", "data.numbers": "[price]"} | more)
    check_trained_once(run_dir, [{"tags": [], "price": 0} | record for record in early + late])
    assert "is malformed: column 'click'" in capsys.readouterr().err
    assert isinstance(mt.load(run_dir, trust=True).features.ids[1], Bag)


def test_a_dump_with_no_records_yet_is_no_history(url, run_dir, train, tmp_path):
    dump(input=url, output=tmp_path / "dump", drain=True)
    send(url, examples(range(20)))
    train({"data.path": tmp_path / "dump"})
    check_trained_once(run_dir, examples(range(20)))


def test_other_history_is_followed_by_the_whole_topic_and_is_not_read_again(url, run_dir, train, tmp_path):
    write(tmp_path / "logs" / "1.jsonl", examples(range(70)))
    send(url, examples(range(70, 100)))
    train({"data.path": tmp_path / "logs"})
    write(tmp_path / "logs" / "2.jsonl", examples(range(70, 100)))
    train({"data.path": tmp_path / "logs", "resume": True})
    check_trained_once(run_dir, examples(range(100)))


def test_passes_come_in_any_order_and_are_made_once(new_topic, run_dir, tmp_path):
    first, second = new_topic(), new_topic()
    send(first, examples(range(30)))
    send(second, examples(range(30, 90)))
    dump(input=second, output=tmp_path / "dump", drain=True)
    send(second, examples(range(90, 110)))
    passes = [
        f"{{stream: '{first}', drain: true}}",
        "{}",
        f"{{path: '{tmp_path / 'dump'}'}}",
        f"{{stream: '{second}', drain: true}}",
        f"{{path: ['{write(tmp_path / 'b.jsonl', examples(range(140, 150)))}']}}",
    ]
    settings = tallying(run_dir) | {"schedule": "passes", "schedule.passes": f"[{', '.join(passes)}]"}
    settings["data.path"] = write(tmp_path / "a.jsonl", examples(range(110, 140)))
    call("train", settings)
    check_trained_once(run_dir, examples(range(150)))
    send(first, examples([999]))
    call("train", settings | {"resume": True})
    check_trained_once(run_dir, examples(range(150)))


def test_a_dump_of_what_was_trained_on_online_is_not_trained_on_again(url, run_dir, train, tmp_path, capsys):
    send(url, examples(range(10)))
    train()
    dump(input=url, output=tmp_path / "dump", drain=True)
    train({"data.path": tmp_path / "dump", "resume": True})
    check_trained_once(run_dir, examples(range(10)))
    with pytest.raises(SystemExit):
        call("train", tallying(run_dir) | {"data.path": tmp_path / "dump", "resume": True})
    assert "records that the run has trained on from the topic" in capsys.readouterr().err


@pytest.mark.parametrize("first", [{}, {"schedule": "passes", "schedule.passes": "[{}]"}])
def test_a_dump_that_grows_gives_its_new_files_and_then_its_topic(url, run_dir, train, tmp_path, first):
    settings = {"data.path": tmp_path / "dump", "resume": True}
    for start in 0, 50:
        send(url, examples(range(start, start + 50)))
        dump(input=url, output=tmp_path / "dump", drain=True)
        call("train", tallying(run_dir) | settings | first)
    assert metrics_of(run_dir)["examples"] == (100 if first else 90)
    send(url, examples(range(100, 120)))
    dump(input=url, output=tmp_path / "dump", drain=True)
    send(url, examples(range(120, 130)))
    train(settings)
    check_trained_once(run_dir, examples(range(130)))


def test_wrong_history_and_lost_records_are_errors(url, new_topic, train, tmp_path, capsys):
    def error(settings):
        with pytest.raises(SystemExit):
            train({"data.path": tmp_path / "dump", "overwrite": True} | settings)
        return capsys.readouterr().err

    servers, name = split(url)
    send(url, examples(range(5)), partition=0)
    dump(input=url, output=tmp_path / "dump", drain=True)
    assert f"is a dump of the topic {name}, not of" in error({"schedule.stream": new_topic()})
    assert "no column 'user' (found 'request_id'" in error({"data.ids": "[user]"})
    send(url, examples(range(5, 9)), partition=0)
    with KafkaAdminClient(bootstrap_servers=servers) as admin:
        admin.delete_records({TopicPartition(name, 0): 6})
    assert f"offset 5 of {name}/0 is not on the broker: retention" in error({})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schedule.stream": None}, "needs schedule.stream"),
        ({"schedule.stream": "examples"}, "is not a topic's URL"),
        ({"schedule.duration": "soon"}, "duration='soon' is not a length of time"),
        ({"schedule.slices": 5}, "schedule.slices is not a setting of schedule=online"),
        ({"data.ids": None}, "name the features"),
        ({"data.labels": "[clicked]"}, "so nothing was committed. Of the first, column 'clicked'"),
        ({"data.ids": "[{kind: quantile_buckets, name: timestamp}]"}, "takes its quantiles from history"),
        ({"data.negative_rate": 0.1}, "set negative_rate on `join`"),
    ],
)
def test_a_wrong_online_schedule_is_named(url, train, capsys, settings, message):
    send(url, examples(range(100)))
    with pytest.raises(SystemExit):
        train(settings)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("[]", "is a list such as"),
        ("[{epoch: 2}]", "a pass has the keys path, epochs, shuffle, or stream"),
        ("[{epochs: 0}]", "epochs=0 must be"),
        ("[{path: 2024}]", "put it in quotes"),
        ("[{path: b.csv}]", "no pass reads data.path=a.csv"),
        ("[{}, {stream: 'kafka://127.0.0.1:1/a', drain: no}]", "drain='no' must be true or false"),
        ("[{stream: 'kafka://127.0.0.1:1/a'}, {}]", "needs an end"),
    ],
)
def test_a_wrong_list_of_passes_is_named_before_anything_is_read(run_dir, capsys, passes, message):
    with pytest.raises(SystemExit):
        call(
            "train",
            tallying(run_dir) | {"schedule": "passes", "schedule.passes": passes, "data.path": "a.csv"},
        )
    assert message in capsys.readouterr().err
