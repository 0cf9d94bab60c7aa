"""MovieLens 1M through every command, a broker and HDFS. MONOLITH_TEST_RATINGS=1000209 plays all of it."""

import os
import uuid
import zipfile

import pandas as pd
import pytest

from monolith_torch.data.kafka_dump import pin_dump
from monolith_torch.files import locate
from tests.streaming.jobs import run
from tests.streaming.tally import check_trained_once, metrics_of, tallying
from tests.streaming.topics import committed, end_offset

pytestmark = pytest.mark.slow


@pytest.mark.timeout(3600)
def test_every_rating_is_trained_on_once_with_its_label(real_data, new_topic, hdfs, tmp_path):
    path, count = real_data / "ml-1m.zip", int(os.environ.get("MONOLITH_TEST_RATINGS", 12_000))
    with zipfile.ZipFile(path) as archive:
        lines = archive.read("ml-1m/ratings.dat").splitlines()
    if count < len(lines):
        lines, path = lines[:count], tmp_path / "ratings.dat"
        path.write_bytes(b"\n".join(lines))
    columns = ["user_id", "movie_id", "rating", "timestamp"]
    ratings = pd.DataFrame([map(int, line.split(b"::")) for line in lines], columns=columns)
    liked = ratings.pop("rating") >= 4

    logs = {name: new_topic(name, 4) for name in ("feature_log", "action_log")}
    topic, folder = new_topic("examples", 4), f"{hdfs.url}/{uuid.uuid4().hex}"
    played = run("simulate", {"data": "movielens", "data.path": path, **logs})
    assert f"requests={len(ratings)}, actions={liked.sum()}" in played
    joined = run("join", {**logs, "output": topic, "window": "1h", "drain": True})
    assert "duplicates=0, ignored=0, late=0, orphaned=0, malformed=0" in joined

    dump, run_dir = f"{folder}/dump", f"{folder}/run"
    settings = {"input": topic, "output": dump, "max_records": len(ratings) // 4 + 1, "drain": True}
    assert f"records={len(ratings)}, malformed=0" in run("dump", settings)
    # As if the job had died before its last manifest: that commit's files stay, and must not be read.
    filesystem, root = locate(dump)
    filesystem.rm_file(f"{root}/_manifests/{pin_dump(dump).number:010}.json")
    assert 0.7 < sum(pin_dump(dump).position.values()) / end_offset(topic) < 0.8

    settings = tallying(run_dir, batch_size=1024) | {
        "data.ids": "[{kind: cross, of: [user_id, movie_id]}]",
        "data.path": dump,
        "schedule": "online",
        "schedule.stream": topic,
        "schedule.drain": True,
    }
    print(played, joined, run("train", settings))
    check_trained_once(run_dir, ratings, liked)
    assert metrics_of(run_dir)["online"]["lag"] == 0
    assert sum(committed(topic, "monolith-train", number) for number in range(4)) == end_offset(topic)
