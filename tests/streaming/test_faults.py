"""No example is lost or doubled, whatever happens to the joiners, the dump job or the broker."""

import itertools
import random
import signal
import time
import uuid
from collections import Counter
from contextlib import contextmanager

import pytest

import monolith_torch as mt
from monolith_torch.data.formats.listing import list_files
from monolith_torch.data.kafka_dump import pin_dump
from monolith_torch.live.topics import create_topics
from tests.streaming.cases import action, example, request
from tests.streaming.jobs import run, running
from tests.streaming.tally import check_trained_once, saved_examples, tallying
from tests.streaming.topics import describe, end_offset, read, send
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


class Traffic:
    """Requests, a hundred to the second, with repeats, clicks, orphans and malformed records among them."""

    def __init__(self, create_topic, tmp_path):
        self.urls = {
            name: create_topic(name) for name in ("feature_log", "action_log", "output", "dead_letter")
        }
        self.settings = {**self.urls, "window": 10, "grace": 6, "idle_timeout": "1h"}
        self.settings |= {"memory_mb": 0.2, "state_dir": tmp_path / "state"}
        self.settings |= {"kafka.session_timeout_ms": 6000, "kafka.heartbeat_interval_ms": 300}
        self.rng = random.Random(0)
        self._numbers = itertools.count()
        self._examples, self._dead = [], Counter()

    def send(self, count=2500):
        features, actions = [b"{"], []
        self._dead["malformed"] += 1
        for number in itertools.islice(self._numbers, count):
            id, at, draw = f"r{number}", number / 100, self.rng.random()
            actions += [action(id, at + 5 * self.rng.random())] * (draw < 0.3)
            if draw < 0.01:
                self._dead["orphaned"] += 1
            else:
                features += [request(id, at)] + [request(id, at + 2)] * (draw > 0.95)
                self._examples.append((id, int(draw < 0.3)))
        send(self.urls["action_log"], actions)
        send(self.urls["feature_log"], features)

    def send_and_wait_for_some(self):
        """Returns after a commit, at a seeded point within the joining of what came next."""
        for isolation in "read_committed", "read_uncommitted":
            goal = end_offset(self.urls["output"]) + self.rng.randrange(10, 700)
            self.send()
            wait_until(lambda goal=goal, level=isolation: end_offset(self.urls["output"], level) >= goal)

    def drain_and_check(self):
        run("join", self.settings | {"drain": True})
        examples = [(record["request_id"], record["click"]) for record in read(self.urls["output"])]
        assert sorted(examples) == sorted(self._examples)
        assert Counter(letter["reason"] for letter in read(self.urls["dead_letter"])) == self._dead
        assert list(self.settings["state_dir"].iterdir()) == []


@contextmanager
def dumping(url, folder):
    """A dump job follows the topic through the block, and must then hold each of its records once."""
    with running("dump", {"input": url, "output": folder, "interval": 0.5}) as job:
        yield
        wait_until(lambda: sum(pin_dump(folder).position.values()) == end_offset(url))
        job.terminate()
        assert job.wait() == 0
    assert dumped_ids(folder) == sorted(record["request_id"] for record in read(url))


def test_a_joiner_is_killed(new_topic, tmp_path):
    traffic = Traffic(lambda name: new_topic(name, 3), tmp_path)
    with dumping(traffic.urls["output"], tmp_path / "dump"):
        for _ in range(5):
            with running("join", traffic.settings):
                traffic.send_and_wait_for_some()
            # The second waits out the first one's session. Under one name, the rest take over at once.
            traffic.settings["kafka.group_instance_id"] = "joiner"
        traffic.drain_and_check()


def test_joiners_come_and_go_and_one_comes_back_from_the_dead(new_topic, tmp_path, capfd):
    traffic, log = Traffic(lambda name: new_topic(name, 4), tmp_path), []

    def has_logged(text, count):
        log.extend(capfd.readouterr())
        return "".join(log).count(text) >= count

    with running("join", traffic.settings) as first:
        traffic.send_and_wait_for_some()
        with running("join", traffic.settings) as second:
            traffic.send_and_wait_for_some()
            wait_until(lambda: has_logged("partitions [0, 1]", 1) and has_logged("partitions [2, 3]", 1))
            traffic.send_and_wait_for_some()
            second.terminate()
            assert second.wait() == 0
        wait_until(lambda: has_logged("partitions [0, 1, 2, 3]", 2))
        traffic.send_and_wait_for_some()
        first.send_signal(signal.SIGSTOP)
        with running("join", traffic.settings) as third:
            traffic.send()
            wait_until(lambda: has_logged("partitions [0, 1, 2, 3]", 3))
            traffic.send_and_wait_for_some()
            first.send_signal(signal.SIGCONT)
            traffic.send_and_wait_for_some()
            wait_until(lambda: has_logged("partitions [0, 1]", 2) and has_logged("partitions [2, 3]", 2))
            traffic.send_and_wait_for_some()
            for joiner in first, third:
                joiner.terminate()
                assert joiner.wait() == 0
    traffic.drain_and_check()


def test_the_broker_is_killed_under_a_joiner_and_a_dump_job(start_kafka, tmp_path):
    kafka = start_kafka()
    traffic = Traffic(lambda name: create_topics(kafka.address, name, partitions=2)[0], tmp_path)
    with dumping(traffic.urls["output"], tmp_path / "dump"), running("join", traffic.settings) as joiner:
        for seconds in 0, 4:
            traffic.send_and_wait_for_some()
            kafka.stop(kill=True)
            time.sleep(seconds)
            kafka.start()
        traffic.send_and_wait_for_some()
        joiner.terminate()
        assert joiner.wait() == 0
        traffic.drain_and_check()


def test_of_three_brokers_the_leader_is_killed_under_every_job(start_kafka, tmp_path):
    quick_failover = {"broker.heartbeat.interval.ms": 500, "broker.session.timeout.ms": 4000}
    kafka = start_kafka(brokers=3, settings=quick_failover)
    traffic = Traffic(lambda name: create_topics(kafka.address, name, partitions=3)[0], tmp_path)
    examples, run_dir = traffic.urls["output"], tmp_path / "run"
    online = tallying(run_dir) | {"schedule": "online", "schedule.stream": examples, "snapshot_every": "0.5s"}
    with (
        dumping(examples, tmp_path / "dump"),
        (tmp_path / "train.log").open("w") as log,
        running("train", online, stderr=log) as trainer,
        running("join", traffic.settings) as joiner,
    ):
        traffic.send_and_wait_for_some()
        wait_until(lambda: saved_examples(run_dir))
        for partition in 0, 1:
            wait_until(lambda: all(len(each["isr_nodes"]) == 3 for each in describe(examples)))
            traffic.send_and_wait_for_some()
            kafka.kill_broker(leader := describe(examples)[partition]["leader_id"])
            wait_until(
                lambda leader=leader: all(leader not in each["isr_nodes"] for each in describe(examples))
            )
            traffic.send_and_wait_for_some()
            kafka.start_broker(leader)
        joiner.terminate()
        assert joiner.wait() == 0
        traffic.drain_and_check()
        records = read(examples)
        wait_until(lambda: trainer.poll() is not None or saved_examples(run_dir) >= len(records))
        trainer.terminate()
        assert trainer.wait() == 0, (tmp_path / "train.log").read_text()[-2000:]
    check_trained_once(run_dir, records)


def dumped_ids(url):
    """As a reader that knows nothing of manifests finds them."""
    data = mt.data.files(url, ids=["request_id"], labels=["click"])
    return sorted(id for block in data.raw() for id in block["request_id"].to_pylist())


@pytest.mark.parametrize("scheme", ["url", "web_url"])
def test_a_dump_job_is_killed(new_topic, hdfs, scheme):
    rng, url, folder = (
        random.Random(0),
        new_topic(partitions=2),
        f"{getattr(hdfs, scheme)}/{uuid.uuid4().hex}",
    )
    records = [example(f"r{n}", 100 * n) for n in range(6000)]
    send(url, records)
    settings = {"input": url, "output": folder, "max_records": 400}

    def commits():
        return pinned.number if (pinned := pin_dump(folder)) else 0

    for _ in range(2):
        goal = commits() + 2
        with running("dump", settings):
            wait_until(lambda goal=goal: commits() >= goal)
            time.sleep(rng.uniform(0, 0.5))
    assert sum(pin_dump(folder).position.values()) < len(records)
    run("dump", settings | {"drain": True, "max_records": len(records)})
    assert dumped_ids(folder) == sorted(record["request_id"] for record in records)
    assert len(pin_dump(folder).files) == len(list_files(folder))
