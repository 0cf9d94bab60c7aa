"""MovieLens 1M through every command, Kafka and HDFS, with the joiner, the trainer and the broker killed.

MONOLITH_TEST_RATINGS=1000209 plays all of it.
"""

import os
import uuid
import zipfile

import pandas as pd
import pytest

import monolith_torch as mt
from monolith_torch.data.kafka_dump import pin_dump
from monolith_torch.io import StoragePath
from monolith_torch.live.topics import create_topics
from tests.streaming.jobs import run, running
from tests.streaming.tally import check_trained_once, metrics_of, saved_examples, tallying
from tests.streaming.topics import committed, end_offset, read
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.mark.timeout(3600 if "MONOLITH_TEST_RATINGS" in os.environ else 900)
def test_every_rating_is_trained_on_once_with_its_label(real_data, start_kafka, hdfs, tmp_path):
    path, count = real_data / "ml-1m.zip", int(os.environ.get("MONOLITH_TEST_RATINGS", 12_000))
    with zipfile.ZipFile(path) as archive:
        lines = archive.read("ml-1m/ratings.dat").splitlines()
    if count < len(lines):
        lines, path = lines[:count], tmp_path / "ratings.dat"
        path.write_bytes(b"\n".join(lines))
    columns = ["user_id", "movie_id", "rating", "timestamp"]
    ratings = pd.DataFrame([map(int, line.split(b"::")) for line in lines], columns=columns)
    liked = ratings.pop("rating") >= 4

    kafka, folder = start_kafka(), f"{hdfs.url}/{uuid.uuid4().hex}"
    names = "features", "actions", "examples", "dead-letters"
    features, actions, topic, dead_letters = create_topics(kafka.address, *names, partitions=4)
    logs = {"feature_log": features, "action_log": actions}

    def reach(job, progress, share):
        wait_until(lambda: job.poll() is not None or progress() >= share * len(ratings), every=0.2)
        assert job.poll() is None
        print(f"{job.args[3]} has reached {progress()}")

    def kill_the_broker():
        kafka.stop(kill=True)
        kafka.start()

    played = run("simulate", {"data": "movielens", "data.path": path, **logs})
    assert f"requests={len(ratings)}, actions={liked.sum()}" in played
    settings = {**logs, "output": topic, "dead_letter": dead_letters, "window": "1h", "idle_timeout": "1h"}
    settings["kafka.group_instance_id"] = "joiner"
    with running("join", settings) as joiner:
        reach(joiner, lambda: end_offset(topic), 0.2)
        kill_the_broker()
        reach(joiner, lambda: end_offset(topic), 0.45)
    with running("join", settings) as joiner:
        reach(joiner, lambda: end_offset(topic), 0.7)
    joined = run("join", settings | {"drain": True})
    assert read(dead_letters) == []

    dump, run_dir = f"{folder}/dump", f"{folder}/run"
    settings = {"input": topic, "output": dump, "max_records": len(ratings) // 4 + 1, "drain": True}
    assert f"records={len(ratings)}, malformed=0" in run("dump", settings)
    # As if the job had died before its last manifest: that commit's files stay, and must not be read.
    StoragePath(f"{dump}/_manifests/{pin_dump(dump).number:010}.json").remove()
    history = mt.data.files(pin_dump(dump).files, ids=["user_id"], labels=["click"]).to_frame()
    assert 0.7 < len(history) / len(ratings) < 0.8

    settings = tallying(run_dir, batch_size=1024) | {
        "data.ids": "[{kind: cross, of: [user_id, movie_id]}]",
        "data.path": dump,
        "schedule": "online",
        "schedule.stream": topic,
        "resume": True,
        "snapshot_every": len(ratings) // 50_000 + 1,
    }
    with running("train", settings) as trainer:
        reach(trainer, lambda: saved_examples(run_dir), 0.3)
    # On few ratings the first can outrun its kill. Nothing then tells that the second has found the broker.
    is_behind = saved_examples(run_dir) < 0.77 * len(ratings)
    assert is_behind or count < 500_000
    with running("train", settings) as trainer:
        reach(trainer, lambda: saved_examples(run_dir), 0.77)
        if is_behind:
            kill_the_broker()
        reach(trainer, lambda: saved_examples(run_dir), 0.87)
    print(played, joined, run("train", settings | {"schedule.drain": True}))
    check_trained_once(run_dir, ratings, liked)
    assert metrics_of(run_dir)["online"]["lag"] == 0
    assert sum(committed(topic, "monolith-train", number) for number in range(4)) == end_offset(topic)
