"""Joiners in a thread of the test's own process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

from monolith_torch.streaming import join
from tests.streaming.topics import read, split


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


def labels(urls):
    return [(record["request_id"], record["click"]) for record in read(urls.output)]
