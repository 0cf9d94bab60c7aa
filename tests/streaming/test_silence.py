"""An outage upstream of a topic costs time, and never a label or a request."""

import time
from collections import Counter
from contextlib import ExitStack

import pytest
from kafka import KafkaProducer

from monolith_torch.streaming import join
from tests.streaming.cases import T, action, request, to_line
from tests.streaming.joiners import joining, labels, new_topics, partition_of, two_joiners
from tests.streaming.topics import read, send, split
from tests.waiting import wait_until

WINDOW, PARTITIONS = 1, 3


class Outage:
    """A hundred requests a second for seven windows, half of them clicked. The outage begins after two."""

    def __init__(self, new_topic, silent):
        self.urls, self._silent = new_topics(new_topic, PARTITIONS), silent
        self._logs = {
            "feature_log": [request(f"r{n}", n / 100) for n in range(700)],
            "action_log": [action(f"r{n}", n / 100 + 0.5) for n in range(0, 700, 2)],
        }
        for name, records in self._logs.items():
            send(vars(self.urls)[name], [r for r in records if name not in silent or r["timestamp"] < T + 2])

    def last(self, caplog):
        wait_until(lambda: "silent" in caplog.text or len(labels(self.urls)) > 150)
        time.sleep(3 * WINDOW)

    def end(self):
        """Each partition gets its whole backlog in turn, after a pause that makes the others idle."""
        with KafkaProducer(bootstrap_servers=split(self.urls.output)[0]) as producer:
            for number in range(PARTITIONS):
                for name in self._silent:
                    for record in self._logs[name]:
                        id = record["request_id"]
                        if record["timestamp"] >= T + 2 and partition_of(id, PARTITIONS) == number:
                            producer.send(split(vars(self.urls)[name])[1], to_line(record), id.encode())
                producer.flush()
                time.sleep(0.9)
        wait_until(lambda: len(labels(self.urls)) + len(read(self.urls.dead_letter)) >= 550)

    def check(self):
        join(**vars(self.urls), window=WINDOW, drain=True)
        found = labels(self.urls)
        wrong = sum(click == int(id[1:]) % 2 for id, click in found)
        dead = Counter(letter["reason"] for letter in read(self.urls.dead_letter))
        assert (len(dict(found)), len(found), wrong, dead) == (700, 700, 0, {})


@pytest.mark.parametrize(
    "silent",
    [
        ["action_log"],
        pytest.param(["feature_log"], marks=pytest.mark.slow),
        pytest.param(["feature_log", "action_log"], marks=pytest.mark.slow),
    ],
    ids="+".join,
)
def test_a_silent_topic_holds_time_back(new_topic, caplog, silent):
    outage = Outage(new_topic, silent)
    with joining(outage.urls, window=WINDOW, memory_mb=0.05) as counts:
        outage.last(caplog)
        outage.end()
    outage.check()
    assert all(f"{vars(outage.urls)[name]} has been silent" in caplog.text for name in silent)
    assert counts.result().held_seconds >= WINDOW


@pytest.mark.slow
def test_time_stays_held_across_a_restart_and_among_several_joiners(new_topic, caplog):
    outage = Outage(new_topic, ["action_log"])
    with joining(outage.urls, window=WINDOW):
        outage.last(caplog)
    with ExitStack() as stack:
        two_joiners(stack, outage.urls, caplog, window=WINDOW)
        outage.end()
    outage.check()


@pytest.mark.slow
def test_a_joiner_whose_own_partitions_are_quiet_follows_the_others(new_topic, caplog):
    urls = new_topics(new_topic, 2)
    quiet, busy = (next(f"r{n}" for n in range(99) if partition_of(f"r{n}", 2) == each) for each in (0, 1))
    send(urls.feature_log, [request(quiet)])
    with ExitStack() as stack:
        two_joiners(stack, urls, caplog, window=WINDOW)
        send(urls.feature_log, [request(busy, 100)])
        send(urls.action_log, [action(busy, 100)])
        assert wait_until(lambda: labels(urls)) == [(quiet, 0)]


def test_a_request_from_the_future_makes_none_late_after_a_drain(new_topic, caplog):
    urls, now = new_topics(new_topic), time.time() - T
    send(urls.feature_log, [request("a", now - 100), request("ahead", now + 7200)])
    join(**vars(urls), drain=True)
    send(urls.feature_log, [request("a", now - 100), request("b", now - 50)])
    join(**vars(urls), drain=True)
    assert labels(urls) == [("a", 0), ("ahead", 0), ("b", 0)]
    assert f"{urls.action_log} ends more than a window before" in caplog.text


def test_clicks_from_the_future_do_not_speak_for_those_that_are_still_to_come(new_topic, caplog):
    urls, start = new_topics(new_topic), time.time() - T - 600
    send(urls.feature_log, [request("a", start), request("b", start + 500)])
    send(urls.action_log, [action("x", start), *(action(f"ahead{n}", start + 7200) for n in range(100))])
    with joining(urls, window=10, idle_timeout=0.1):
        wait_until(lambda: "silent" in caplog.text or labels(urls))
        send(urls.action_log, [action("a", start + 1), action("b", start + 501)])
        assert wait_until(lambda: labels(urls)) == [("a", 1)]
