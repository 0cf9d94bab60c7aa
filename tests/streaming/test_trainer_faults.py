"""No example is lost or trained on twice, whatever happens to the trainer or to its broker."""

import random
import signal
import time
import uuid

import pytest

from monolith_torch.live.topics import create_topics
from monolith_torch.streaming import dump
from tests.streaming.jobs import call, running
from tests.streaming.tally import check_trained_once, examples, saved_examples, tallying
from tests.streaming.topics import send
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


def online(url, run_dir, **tally):
    schedule = {"schedule": "online", "schedule.stream": url, "resume": True, "snapshot_every": 5}
    return tallying(run_dir, **tally) | schedule


def wait_until_saved(trainer, run_dir, count):
    wait_until(lambda: trainer.poll() is not None or saved_examples(run_dir) >= count)
    assert trainer.poll() is None


@pytest.mark.parametrize("scheme", ["url", "web_url"])
def test_a_trainer_on_hdfs_is_killed_in_history_and_online(new_topic, hdfs, scheme):
    rng, url = random.Random(0), new_topic(partitions=3)
    history, run_dir = (f"{getattr(hdfs, scheme)}/{uuid.uuid4().hex}" for _ in range(2))
    settings, sent = online(url, run_dir, batch_size=2) | {"data.path": history}, 0

    def send_more(count):
        nonlocal sent
        send(url, examples(range(sent, sent + count)))
        sent += count

    send_more(1000)
    dump(input=url, output=history, partition_by="year", max_records=600, drain=True)
    with running("train", settings) as trainer:
        wait_until_saved(trainer, run_dir, 1)
    assert saved_examples(run_dir) < sent
    # The dump grows past the manifest that the run has pinned.
    send_more(200)
    dump(input=url, output=history, partition_by="year", drain=True)
    with running("train", settings) as trainer:
        wait_until_saved(trainer, run_dir, sent - 100)
        send_more(600)
        wait_until_saved(trainer, run_dir, sent - 600 + rng.randrange(1, 100))
        time.sleep(rng.uniform(0, 0.2))
    call("train", settings | online(url, run_dir) | {"schedule.drain": True})
    check_trained_once(run_dir, examples(range(sent)))


def test_the_broker_is_killed_under_a_trainer(start_kafka, tmp_path):
    kafka, run_dir = start_kafka(), tmp_path / "run"
    [url] = create_topics(kafka.address, "examples", partitions=2)
    with running("train", online(url, run_dir) | {"snapshot_every": "0.2s"}) as trainer:
        for round, seconds in enumerate([0, 7]):
            send(url, examples(range(3000 * round, 3000 * (round + 1))))
            wait_until_saved(trainer, run_dir, 3000 * round + 1)
            kafka.stop(kill=True)
            time.sleep(seconds)
            kafka.start()
        wait_until_saved(trainer, run_dir, 6000)
        # It takes its last snapshot without a broker, too.
        kafka.stop(kill=True)
        trainer.send_signal(signal.SIGTERM)
        assert trainer.wait() == 0
    check_trained_once(run_dir, examples(range(6000)))


def test_workers_share_the_partitions_and_another_number_of_them_goes_on(new_topic, tmp_path):
    url, run_dir = new_topic(partitions=3), tmp_path / "run"
    send(url, examples(range(1000)))
    dump(input=url, output=tmp_path / "dump", drain=True)
    history = {"data.path": tmp_path / "dump"}
    cluster = {"cluster": "local", "cluster.servers": 2, "cluster.workers": 2}
    with running("train", online(url, run_dir, batch_size=10, workers=2) | history | cluster) as trainer:
        # One worker has nothing to read for a while.
        send(url, examples(range(1000, 2000)), partition=1)
        wait_until_saved(trainer, run_dir, 1900)
        send(url, examples(range(2000, 6000)))
        wait_until_saved(trainer, run_dir, 2200)
        trainer.send_signal(signal.SIGTERM)
        assert trainer.wait() == 0
    send(url, examples(range(6000, 6500)))
    call("train", online(url, run_dir) | history | {"schedule.drain": True})
    check_trained_once(run_dir, examples(range(6500)))
