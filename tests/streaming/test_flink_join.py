import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from kafka import TopicPartition

from monolith_torch.live.service import free_port
from monolith_torch.live.topics import create_topics
from monolith_torch.streaming import join
from scripts.services.install import FLINK, FLINK_KAFKA, KAFKA
from tests.streaming import cases, value_cases
from tests.streaming.cases import action, example, read_lines, request, write_lines
from tests.streaming.topics import (
    administer,
    committed,
    end_offset,
    make_again,
    read,
    read_messages,
    send,
    split,
)
from tests.waiting import wait_until

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "monolith_torch/streaming/flink/flink_join.py"
LOGS = ("feature_log", "action_log")
TOPICS = (*LOGS, "output", "dead_letter")
NO_RESTARTS = ("--flink", "restart-strategy.type=none")


@contextmanager
def flink_job(folder, urls, *options):
    """The process, which gets `kill -9` when the block ends. Its errors go to `folder / "errors"`."""
    assert FLINK.exists(), "run python -m scripts.services.install"
    command = [FLINK / "bin" / "python", SCRIPT, "--window", str(cases.WINDOW), "--labels", *cases.LABELS]
    command += [word for name, url in urls.items() for word in (f"--{name.replace('_', '-')}", url)]
    command += ["--flink", "parallelism.default=2", "--flink", f"io.tmp.dirs={folder}", *options]
    environment = {
        **os.environ,
        "PATH": f"{FLINK / 'bin'}:{os.environ['PATH']}",
        "FLINK_LOG_DIR": str(folder),
        "JVM_ARGS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    }
    environment.pop("PYTHONPATH", None)
    with (
        open(folder / "errors", "w") as errors,
        subprocess.Popen(command, env=environment, stderr=errors, start_new_session=True) as process,
    ):
        try:
            yield process
        finally:
            # With its JVM.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            print((folder / "errors").read_text())


def group_of(urls):
    return urls["output"].rpartition("/")[2]


def over_topics(folder, urls, idle_timeout=2):
    """The options that every job on topics has here."""
    options = ["--grace", "100", "--idle-timeout", str(idle_timeout), "--group", group_of(urls)]
    options += ["--flink", "execution.checkpointing.interval=1s"]
    options += ["--flink", f"execution.checkpointing.dir=file://{folder / 'checkpoints'}"]
    return options + [word for jar in FLINK_KAFKA.glob("*.jar") for word in ("--jar", jar)]


def wait_for(job, condition):
    def holds():
        assert job.poll() is None
        return condition()

    wait_until(holds, every=0.5)


def wait_for_checkpoint(job, urls):
    """Until one covers all that the logs hold, since Flink then tells the group."""

    def has_read(url):
        return sum(committed(url, group_of(urls), number) or 0 for number in (0, 1)) == end_offset(url)

    wait_for(job, lambda: all(has_read(urls[name]) for name in LOGS))


def failure_of(job, folder):
    assert job.wait(200) == 1
    return (folder / "errors").read_text()


def test_over_files_it_labels_and_samples_the_very_requests_that_the_joiner_does(tmp_path):
    requests = [json.dumps(request(f"é😀\0{n}"), ensure_ascii=False).encode() for n in range(500)]
    # Under many ids, so that sampling shows which of the cases each takes for a positive.
    valued = {
        side: [
            record | {"request_id": f"{record['request_id']}-{copy}"}
            for copy in range(12)
            for record in cases.records(side, value_cases.CASES)
        ]
        for side in ("features", "actions")
    }
    logs = {
        "feature_log": write_lines(
            tmp_path / "f.jsonl", cases.records("features") + requests + valued["features"]
        ),
        "action_log": write_lines(tmp_path / "a.jsonl", cases.records("actions") + valued["actions"][::-1]),
    }
    outputs = {"output": tmp_path / "ours.jsonl", "dead_letter": tmp_path / "dead.jsonl"}
    counts = join(**logs, **outputs, **value_cases.SETTINGS, negative_rate=0.3, seed=7)
    folders = {name: tmp_path / name for name in outputs}
    with flink_job(
        tmp_path, logs | folders, *value_cases.FLINK, "--negative-rate", "0.3", "--seed", "7"
    ) as job:
        assert job.wait() == 0
    ours, our_dead = map(read_lines, outputs.values())
    theirs, their_dead = (read_lines(*folder.glob("part-*")) for folder in folders.values())
    assert sorted(map(json.dumps, theirs)) == sorted(map(json.dumps, ours))
    reasons = [sorted((each["reason"], each["record"]) for each in dead) for dead in (our_dead, their_dead)]
    assert reasons[0] == reasons[1]
    assert 0.25 < 1 - counts.sampled_out / (counts.sampled_out + counts.examples - counts.positives) < 0.35


def test_the_shared_cases_on_compressed_topics_with_sasl_and_a_short_transaction_limit(start_kafka, tmp_path):
    broker = start_kafka(settings={"transaction.max.timeout.ms": 300_000}, users={"me": "s3cret"})
    urls = {
        name: create_topics(broker.address, name, partitions=2, configs={"compression.type": codec})[0]
        for name, codec in zip(TOPICS, ("zstd", "lz4", "snappy", "gzip"), strict=True)
    }
    send(urls["feature_log"], cases.records("features"))
    send(urls["action_log"], cases.records("actions"))
    module = "org.apache.flink.kafka.shaded.org.apache.kafka.common.security.plain.PlainLoginModule"
    (tmp_path / "settings").write_text(
        "--kafka=security.protocol=SASL_SSL\n--kafka=sasl.mechanism=PLAIN\n"
        f'\n--kafka sasl.jaas.config={module} required username="me" password="s3cret";\n'
        f"--kafka=ssl.truststore.type=PEM\n--kafka=ssl.truststore.location={broker.certificate}\n"
        "--kafka=transaction.timeout.ms=300000\n"
    )
    secure = {name: url.replace(broker.address, broker.secure_address) for name, url in urls.items()}
    options = [*over_topics(tmp_path, urls), f"@{tmp_path / 'settings'}"]
    with flink_job(tmp_path, secure, *options, "--jar", *KAFKA.glob("zstd-jni-*.jar")) as job:
        # Flink takes a slow first fetch for idleness, so time may pass only once all has been read.
        wait_for_checkpoint(job, urls)
        # It passes in one partition of each topic. The others must not hold it back.
        for name in LOGS:
            send(urls[name], [action(name, 10_000, "scroll")], partition=0)
        examples, dead = len(cases.records("examples")), len(cases.records("dead"))
        wait_for(job, lambda: len(read(urls["output"])) >= examples)
        wait_for(job, lambda: len(read(urls["dead_letter"])) >= dead)
        cases.check(read(urls["output"]), read(urls["dead_letter"]))
        assert {message.key for message in read_messages(urls["output"])} >= {b"a", b"17"}

        latin = json.dumps(request("latin", 10_000, city="Köln"), ensure_ascii=False).encode("latin-1")
        send(urls["feature_log"], [request("tardy"), latin, None])
        wait_for(job, lambda: len(read(urls["dead_letter"])) >= dead + 3)
    reasons = {letter["record"][:22]: letter["reason"] for letter in read(urls["dead_letter"])}
    assert reasons['{"request_id": "tardy"'] == "late"
    assert reasons['{"request_id": "latin"'] == reasons[""] == "malformed"
    logs = (tmp_path / "errors").read_text() + "".join(log.read_text() for log in tmp_path.glob("flink*.log"))
    assert "sasl.jaas.config" in logs and "s3cret" not in logs


def test_each_request_gives_one_example_across_a_cancel_and_a_kill(new_topic, tmp_path):
    urls, port = {name: new_topic(name, 2) for name in (*LOGS, "output")}, free_port()
    options = [*over_topics(tmp_path, urls, idle_timeout=3600), "--flink", f"rest.port={port}"]

    def ids(life):
        return [f"{life}-{number}" for number in range(200)]

    def play(life):
        """The clicks on requests that only the checkpoint holds, and then requests that close those."""
        if life:
            send(urls["action_log"], [action(id, 1000 * (life - 1) + 1) for id in ids(life - 1)[::2]])
        send(urls["action_log"], [action(id, 1000 * life, "scroll") for id in ids(life)])
        send(urls["feature_log"], [request(id, 1000 * life) for id in ids(life)])

    play(0)
    play(1)
    with flink_job(tmp_path, urls, *options) as job:
        wait_for(job, lambda: len(read(urls["output"])) >= 200)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as rest:
            (running,) = rest.get("/jobs").json()["jobs"]
            rest.patch(f"/jobs/{running['id']}").raise_for_status()
        assert "cancel" in failure_of(job, tmp_path)
    assert list(tmp_path.glob("checkpoints/**/_metadata"))

    play(2)
    # This job is killed with examples in a transaction that it never commits.
    with flink_job(tmp_path, urls, *options, "--flink", "execution.checkpointing.min-pause=1h") as job:
        wait_for(
            job, lambda: end_offset(urls["output"]) - end_offset(urls["output"], "read_committed") >= 100
        )

    play(3)
    with flink_job(tmp_path, urls, *options) as job:
        wait_for(job, lambda: len(read(urls["output"])) >= 600)
        wait_for_checkpoint(job, urls)
    expected = [
        example(id, 1000 * life, click=1 - number % 2)
        for life in range(3)
        for number, id in enumerate(ids(life))
    ]
    assert sorted(read(urls["output"]), key=json.dumps) == sorted(expected, key=json.dumps)


def test_a_request_in_a_checkpoint_may_have_its_labels_by_name():
    code = """
import flink_join
join = flink_join.KeyedWindowJoin(flink_join.parse_arguments())
request = {"time": 0, "line": "{}", "labels": ["click"]}
assert not list(join.claim(request, 1, "buy", '{"action": "buy"}'))
print(next(join.emit("a", request))[2])
"""
    options = ["--feature-log=f", "--action-log=a", "--output=e", "--labels", "click", "buy", "hide"]
    printed = subprocess.check_output([FLINK / "bin" / "python", "-Bc", code, *options], cwd=SCRIPT.parent)
    assert json.loads(printed) == {"click": 1, "buy": 1, "hide": 0, "negative_rate": 1, "label_delay": 3600}


def test_a_silent_topic_holds_time_back(new_topic, tmp_path):
    urls = {name: new_topic(name, 2) for name in TOPICS}
    options = [*over_topics(tmp_path, urls, idle_timeout=1), "--grace", "1"]

    def play(name, numbers, partitions=(0, 1)):
        for partition in partitions:
            own = [n for n in numbers if n % 2 == partition]
            records = [request(n, n) if name == "feature_log" else action(n, n + 1) for n in own]
            send(urls[name], records, partition=partition)

    for name in LOGS:
        play(name, range(100))
    with flink_job(tmp_path, urls, *options) as job:
        for start, (going, silent) in (100, LOGS), (200, LOGS[::-1]):
            wait_for(job, lambda start=start: len(read(urls["output"])) >= start - 30)
            play(going, range(start, start + 100))
            time.sleep(8)
            # Its partitions wake one after the other.
            for partition in 0, 1:
                play(silent, range(start, start + 100), [partition])
                time.sleep(2)
        wait_for(job, lambda: len(read(urls["output"])) + len(read(urls["dead_letter"])) >= 280)
    clicks = {record["request_id"]: record["click"] for record in read(urls["output"])}
    assert ([clicks.get(n) for n in range(270)].count(1), len(read(urls["dead_letter"]))) == (270, 0)
    logs = (tmp_path / "errors").read_text() + "".join(log.read_text() for log in tmp_path.glob("flink*.log"))
    assert f"{split(urls['action_log'])[1]} has been silent" in logs


def test_dates_as_digits_are_refused_until_their_format_is_named(tmp_path):
    clicks = [action("a", 0) | {"timestamp": 20240131}, action("b", 0) | {"timestamp": 20240201}]
    urls = {
        "feature_log": write_lines(
            tmp_path / "f.jsonl", [request(id) | {"timestamp": 20240131} for id in "ab"]
        ),
        "action_log": write_lines(tmp_path / "a.jsonl", clicks),
        "output": tmp_path / "flink",
    }
    with flink_job(tmp_path, urls, *NO_RESTARTS) as job:
        assert "--time-format %Y%m%d" in failure_of(job, tmp_path)
    with flink_job(tmp_path, urls, "--window", "3600", "--time-format", "%Y%m%d") as job:
        assert job.wait() == 0
    examples = read_lines(*urls["output"].glob("part-*"))
    assert {example["request_id"]: example["click"] for example in examples} == {"a": 1, "b": 0}


def test_it_stops_where_retention_has_removed_what_it_has_not_read(new_topic, tmp_path):
    urls = {name: new_topic(name, 2) for name in (*LOGS, "output")}
    send(urls["feature_log"], [request("r")])
    with flink_job(tmp_path, urls, *over_topics(tmp_path, urls)) as job:
        wait_for_checkpoint(job, urls)
    # In a partition from which the job has never had a record.
    send(urls["action_log"], [action("r", 1), action("r", 2, "scroll")], partition=0)
    _, topic = split(urls["action_log"])
    with administer(urls["action_log"]) as admin:
        admin.delete_records({TopicPartition(topic, 0): 1})
    # With the usual restarts, which must not go on for ever.
    soon = ["--flink", "restart-strategy.failure-rate.delay=0s"]
    soon += ["--flink", "restart-strategy.failure-rate.max-failures-per-interval=1"]
    with flink_job(tmp_path, urls, *over_topics(tmp_path, urls), *soon) as job:
        errors = failure_of(job, tmp_path)
    assert "retention removed them" in errors and topic in errors
    assert read(urls["output"]) == []

    # Nor does it get round the gap by starting afresh.
    shutil.rmtree(tmp_path / "checkpoints")
    with flink_job(tmp_path, urls, *over_topics(tmp_path, urls)) as job:
        assert "holds no checkpoint" in failure_of(job, tmp_path)


def framed(count):
    """Actions as a producer with Schema Registry writes JSON."""
    return [b"\0\0\0\0\1" + cases.to_line(action(number, 10 * number)) for number in range(count)]


def test_it_stops_and_writes_nothing_when_its_first_records_are_unreadable(new_topic, tmp_path):
    urls = {name: new_topic(name, 2) for name in TOPICS}
    send(urls["action_log"], framed(300))
    with flink_job(tmp_path, urls, *over_topics(tmp_path, urls), *NO_RESTARTS) as job:
        errors = failure_of(job, tmp_path)
    assert "first 100 records of the actions" in errors and "Schema Registry" in errors
    assert read(urls["dead_letter"]) == []


def test_a_few_unreadable_actions_stop_it_before_any_request_leaves_as_a_negative(new_topic, tmp_path):
    urls = {name: new_topic(name, 2) for name in TOPICS}
    send(urls["action_log"], framed(3))
    with flink_job(tmp_path, urls, *over_topics(tmp_path, urls), *NO_RESTARTS) as job:
        wait_for_checkpoint(job, urls)
        send(urls["feature_log"], [request(number, 10 * number) for number in range(300)])
        errors = failure_of(job, tmp_path)
    assert "first 3 records of the actions" in errors and "Schema Registry" in errors
    assert read(urls["output"]) == read(urls["dead_letter"]) == []

    # More than would stop it, on top of those that the checkpoint holds back.
    send(urls["action_log"], framed(150))
    with flink_job(
        tmp_path, urls, *over_topics(tmp_path, urls), "--skip-unreadable", "--max-silence", "2"
    ) as job:
        wait_for(job, lambda: read(urls["output"]) and len(read(urls["dead_letter"])) >= 153)
    assert [letter["reason"] for letter in read(urls["dead_letter"])] == ["malformed"] * 153


def test_it_stops_when_one_producer_changes_over_to_a_registry(new_topic, tmp_path):
    urls = {name: new_topic(name, 2) for name in TOPICS}
    for partition in 0, 1:
        send(urls["action_log"], [action("plain", 1), *framed(3)], partition=partition)
    with flink_job(tmp_path, urls, *over_topics(tmp_path, urls), *NO_RESTARTS) as job:
        wait_until(lambda: job.poll() is not None or read(urls["dead_letter"]), every=0.5)
        assert read(urls["dead_letter"]) == []
        assert "Schema Registry" in failure_of(job, tmp_path)


def test_it_does_not_resume_in_a_topic_that_was_made_again(new_topic, tmp_path):
    urls = {name: new_topic(name, 2) for name in (*LOGS, "output")}
    send(urls["action_log"], [action("old", 1)], partition=0)
    with flink_job(tmp_path, urls, *over_topics(tmp_path, urls)) as job:
        wait_for_checkpoint(job, urls)
    make_again(urls["action_log"])
    send(urls["action_log"], [action("new", 2), action("newer", 3)], partition=0)
    with flink_job(tmp_path, urls, *over_topics(tmp_path, urls)) as job:
        wait_until(lambda: job.poll() is not None or committed(urls["action_log"], group_of(urls)), every=0.5)
        assert job.poll() == 1
        assert "was deleted and recreated" in failure_of(job, tmp_path)
