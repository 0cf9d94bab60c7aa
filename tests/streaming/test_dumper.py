import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest

from monolith_torch.data.kafka_dump import Manifests, pin_dump
from monolith_torch.errors import InputError, StorageError
from monolith_torch.streaming import DumpCounts, dump
from tests.streaming.cases import example, read_lines
from tests.streaming.topics import committed, offsets, send, split
from tests.waiting import wait_until

DAY = 86_400


def dumped(url, number=None):
    rows = [row for file in pin_dump(url, number).files for row in pq.ParquetFile(file).read().to_pylist()]
    return sorted(rows, key=lambda row: row["timestamp"])


def test_each_run_adds_what_is_new_in_a_folder_for_each_day(new_topic, tmp_path):
    url, folder, dead = new_topic(partitions=2), tmp_path / "dump", tmp_path / "dead.jsonl"
    name = split(url)[1]
    first = [example(f"r{n}", n * DAY / 4, rare=n) for n in range(8)]
    send(url, [*first, b"{", {"request_id": "timeless"}], partition=0)
    counts = dump(input=url, output=folder, dead_letter=dead, drain=True)
    assert counts == DumpCounts(records=8, malformed=2, files=3, commits=1)
    assert [letter["offset"] for letter in read_lines(dead)] == [8, 9]
    days = [f"date=2023-11-{day}" for day in (14, 15, 16)]
    assert sorted(path.name for path in folder.iterdir()) == ["_manifests", *days]
    pinned = pin_dump(folder)
    assert (pinned.topic, offsets(pinned.position)) == (name, {f"{name}/0": 10, f"{name}/1": 0})
    assert committed(url, f"monolith-dump-{name}") == 10

    second = [example(f"s{n}", 3 * DAY + n) for n in range(5)]
    send(url, second, partition=1)
    assert dump(input=url, output=folder, max_records=2, drain=True) == DumpCounts(5, 0, 3, 3)
    assert dumped(folder) == first + [record | {"rare": None} for record in second]
    assert pin_dump(folder, pinned.number) == pinned


def test_files_of_a_commit_that_never_ended_are_removed(new_topic, tmp_path, monkeypatch):
    url, records = new_topic(), [example(f"r{n}", n * DAY) for n in range(3)]
    send(url, records)
    commit = Manifests.commit

    def fail_with_files(self, number, topic, position, new_files):
        if new_files:
            raise StorageError("no space left")
        commit(self, number, topic, position, new_files)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="no space left"):
        patch.setattr(Manifests, "commit", fail_with_files)
        dump(input=url, output=tmp_path, drain=True)
    assert (len(list(tmp_path.rglob("*.parquet"))), dumped(tmp_path)) == (3, [])
    dump(input=url, output=tmp_path, drain=True)
    assert (len(list(tmp_path.rglob("*.parquet"))), dumped(tmp_path)) == (3, records)


def test_a_second_job_on_the_folder_ends_the_first(new_topic, tmp_path):
    url, stop = new_topic(), threading.Event()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(dump, input=url, output=tmp_path, interval="1h", stop=stop)
        try:
            wait_until(lambda: pin_dump(tmp_path))
            send(url, [example("a")])
            dump(input=url, output=tmp_path, drain=True)
        finally:
            stop.set()
        with pytest.raises(InputError, match="another dump job has taken over"):
            first.result()
    assert (len(list(tmp_path.rglob("*.parquet"))), dumped(tmp_path)) == (1, [example("a")])


def test_a_folder_that_holds_something_else_is_refused(new_topic, tmp_path):
    dump(input=new_topic("one"), output=tmp_path / "dump", drain=True)
    with pytest.raises(InputError, match="is a dump of the topic one-"):
        dump(input=new_topic("other"), output=tmp_path / "dump", drain=True)
    with pytest.raises(InputError, match="holds files but is not a dump"):
        dump(input=new_topic(), output=tmp_path, drain=True)
