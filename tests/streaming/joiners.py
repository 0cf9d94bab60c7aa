"""Joiners in a thread of the test's own process."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

from kafka.partitioner import murmur2

from monolith_torch.streaming import join
from tests.streaming.topics import read, split
from tests.waiting import wait_until


def new_topics(new_topic, partitions=1):
    names = ("feature_log", "action_log", "output", "dead_letter")
    return SimpleNamespace(**{name: new_topic(name, partitions) for name in names})


def group_of(urls):
    return f"monolith-join-{split(urls.output)[1]}"


@contextmanager
def in_a_thread(job, **settings):
    """Yields the future of the job's counts. The job's error is raised as the block ends."""
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        counts = pool.submit(job, **settings, stop=stop)
        try:
            yield counts
        finally:
            stop.set()
            counts.result()


def joining(urls, **settings):
    return in_a_thread(join, **vars(urls), **settings)


def two_joiners(stack, urls, caplog, **settings):
    """Returns once they have shared the partitions out."""
    caplog.set_level(logging.INFO, "monolith_torch")
    jobs = [
        stack.enter_context(joining(urls, kafka={"heartbeat_interval_ms": 200}, **settings)) for _ in range(2)
    ]

    def owners():
        latest = {r.thread: r.args[0] for r in caplog.records if r.msg.startswith("joining partitions")}
        return [set(numbers) for numbers in latest.values() if numbers]

    wait_until(lambda: len(owned := owners()) == 2 and not owned[0] & owned[1])
    return jobs


def partition_of(id, partitions):
    """By Java's partitioner."""
    return (murmur2(id.encode()) & 0x7FFFFFFF) % partitions


def labels(urls):
    return [(record["request_id"], record["click"]) for record in read(urls.output)]
