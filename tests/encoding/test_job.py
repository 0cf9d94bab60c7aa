import json
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.datasets import load_svmlight_file

from monolith_torch import data
from monolith_torch.data.formats.outputs import write_tables
from monolith_torch.encoding import FeatureIndex, counting, encode, job
from monolith_torch.encoding.samples import SampleWriter
from monolith_torch.errors import InputError
from monolith_torch.features import Statistic
from tests.data.examples import examples, values

LOG = {
    "user": [1, 1, 2, None],
    "tags": [[1, 1, 5], [5], [], [7]],
    "price": [0.5, 0, 2, -1],
    "y": [1, 0, 0, 1],
}

# `python -c KILLED OUTPUT ENGINE` dies as the index is about to take its name.
KILLED = """
import os, signal, sys
from monolith_torch import data, encoding
from monolith_torch.io.backends import Local
rename = Local.rename
def rename_or_die(self, draft, path, replace):
    if path.endswith("_index.npy"):
        os.kill(os.getpid(), signal.SIGKILL)
    rename(self, draft, path, replace)
Local.rename = rename_or_die
frame = data.frame({"user": [1, 2], "y": [0, 1]}, ids=["user"], labels=["y"])
encoding.encode(frame, sys.argv[1], engine=sys.argv[2], format="libsvm", master="local[1]")
"""
FINISHED = ["_index.npy", "_manifest.json", "part-00000.parquet"]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def small(**more):
    return data.frame(LOG, ids=["user", "tags"], numbers=["price"], labels=["y"], **more)


def with_crosses(dataset, *crosses):
    return dataset.with_features(dataset.features.plus(ids=[{"kind": "cross", "of": of} for of in crosses]))


def check_against_a_counter(dataset, output, report):
    """Kept values and positions match one to one, and each row holds the positions of its kept values."""
    before, after, index = examples(dataset), examples(data.files(output)), FeatureIndex.open(output)
    used = []
    for name in dataset.features.id_names:
        ids = values(before, name)
        counts = Counter(ids)
        kept = [id_ for id_, count in counts.items() if count >= report.min_count]
        found = report.features[name]
        assert (found.occurrences, found.distinct, found.kept) == (len(ids), len(counts), len(kept))
        positions = dict(zip(kept, index.positions(name, kept).tolist(), strict=True))
        expected = [[positions[id_] for id_ in row if id_ in positions] for row in before[name].to_pylist()]
        assert after[name].to_pylist() == expected
        used += positions.values()
    assert sorted(used) == list(range(len(index)))
    assert (report.rows, report.index_size) == (len(dataset), len(index))
    assert after.drop_columns(list(report.features)) == before.drop_columns(list(report.features))


def test_criteo_agrees_with_a_counter(tmp_path, real_data):
    dataset = with_crosses(data.criteo(real_data / "criteo" / "train-10k.txt"), ["C1", "C2"])
    check_against_a_counter(dataset, tmp_path, encode(dataset, tmp_path, min_count=2))


def test_counts_add_up_over_many_tallies_ranges_and_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(counting, "KEYS_A_TALLY", 1000)
    monkeypatch.setattr(counting, "KEYS_A_MERGE", 500)
    monkeypatch.setattr(job, "_FEWEST_PART_ROWS", 3000)
    stream = data.synthetic(12_000)
    pq.write_table(pa.concat_tables(stream.raw()), tmp_path / "log.parquet", row_group_size=1000)
    dataset = with_crosses(
        data.files(tmp_path / "log.parquet", features=stream.features), ["user_id", "item_id"]
    )
    dataset = dataset.split_by_time(0.05)[1]
    report = encode(dataset, tmp_path / "out", min_count=2)
    check_against_a_counter(dataset, tmp_path / "out", report)
    manifest = json.loads((tmp_path / "out" / "_manifest.json").read_text())
    assert manifest["files"] == sorted(path.name for path in (tmp_path / "out").glob("part-*"))
    assert len(manifest["files"]) == 4
    distinct = sum(counts.distinct for counts in report.features.values())
    assert report.expected_collisions == pytest.approx(distinct**2 / 2 / 2**64, rel=1e-3, abs=0)
    assert 0.2 < report.features["item_id"].hit_rate < 1
    assert report.features["user_id_x_item_id"].hit_rate is None
    assert f"{report.features['user_id'].distinct:,}" in str(report)


def test_libsvm_is_what_scikit_learn_reads(tmp_path):
    encode(small(), tmp_path, min_count=2, format="libsvm")
    matrix, labels = load_svmlight_file(str(tmp_path / "part-00000.libsvm"), zero_based=False)
    index = FeatureIndex.open(tmp_path)
    columns = [*index.positions("user", [1]), *index.positions("tags", [1, 5]), len(index)]
    assert matrix.toarray()[:, columns].tolist() == [
        [1, 2, 1, 0.5],
        [1, 0, 1, 0],
        [0, 0, 0, 2],
        [0, 0, 0, -1],
    ]
    assert labels.tolist() == LOG["y"]


def test_the_output_reads_by_naming_its_columns_too(tmp_path):
    encode(small(), tmp_path)
    named = data.files(tmp_path, ids=["user", "tags"], numbers=["price"], labels=["y"])
    assert examples(named) == examples(data.files(tmp_path))


def test_every_value_may_be_dropped(tmp_path):
    check_against_a_counter(small(), tmp_path, encode(small(), tmp_path, min_count=9))


def test_an_unfinished_output_is_not_read_and_a_used_folder_is_not_overwritten(tmp_path):
    encode(small(), tmp_path)
    (tmp_path / "_manifest.json").unlink()
    with pytest.raises(InputError, match="did not finish"):
        data.files(tmp_path)
    with pytest.raises(InputError, match="never overwrites"):
        encode(small(), tmp_path)
    assert np.load(tmp_path / "_index.npy").shape == (5,)


def test_a_failure_leaves_the_folder_ready_for_another_run(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(job, "_report", lambda *_: 1 / 0)
        encode(small(), tmp_path)
    assert encode(small(), tmp_path).index_size == 5


@pytest.mark.parametrize("engine", ["local", pytest.param("spark", marks=pytest.mark.slow)])
def test_a_killed_job_can_be_run_again_and_only_its_own_files_are_removed(tmp_path, engine):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path, engine]).returncode == -signal.SIGKILL
    (tmp_path / "part-of-mine.txt").write_text("mine")
    left = contents(tmp_path)
    assert "part-00000.libsvm" in left and any("_staging" in name for name in left) == (engine == "spark")
    with pytest.raises(InputError, match=r"holds part-of-mine\.txt"):
        encode(small(), tmp_path)
    assert contents(tmp_path) == left
    (tmp_path / "part-of-mine.txt").unlink()
    check_against_a_counter(small(), tmp_path, encode(small(), tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == FINISHED


def test_a_finished_output_stands_even_if_its_job_was_killed_at_the_very_end(tmp_path):
    encode(small(), tmp_path)
    (tmp_path / "_unfinished_encode").write_text("a job")
    finished = contents(tmp_path)
    with pytest.raises(InputError, match="holds a finished output"):
        encode(small(), tmp_path, min_count=2)
    assert contents(tmp_path) == finished and len(data.files(tmp_path)) == 4


def test_of_two_jobs_on_one_folder_the_earlier_stops_and_harms_nothing(tmp_path, monkeypatch):
    reports = []

    def write_after_another_job(*arguments):
        monkeypatch.undo()
        reports.append(encode(small(), tmp_path, min_count=2))
        return SampleWriter.write(*arguments)

    monkeypatch.setattr(SampleWriter, "write", write_after_another_job)
    with pytest.raises(InputError, match="another `encode` has taken"):
        encode(small(), tmp_path)
    check_against_a_counter(small(), tmp_path, *reports)
    assert sorted(contents(tmp_path)) == FINISHED


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ({"statistics": [Statistic("ctr", key="user")]}, {}, "'ctr' cannot be used with `encode`"),
        ({}, {"engine": "flink"}, "local or spark"),
        ({}, {"format": "csv"}, "parquet or libsvm"),
        ({}, {"min_count": 0}, "at least 1"),
    ],
)
def test_wrong_requests_are_refused(tmp_path, more, options, message):
    with pytest.raises(InputError, match=message):
        encode(small(**more), tmp_path, **options)


@pytest.mark.slow
@pytest.mark.parametrize("address", ["url", "web_url"])
def test_from_hdfs_to_hdfs(hdfs, address):
    folder = f"{getattr(hdfs, address)}/encode-{address}"
    for suffix in ("jsonl.gz", "parquet", "parquet"):
        write_tables(f"{folder}/log/day.{suffix}", [pa.table(LOG)])
    dataset = data.files(f"{folder}/log", features=small().features)
    assert encode(dataset, f"{folder}/out", min_count=3).index_size == 3
    assert [len(ids) for ids in examples(data.files(f"{folder}/out"))["tags"].to_pylist()] == [3, 1, 0, 0] * 2
