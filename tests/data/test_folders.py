"""Folders as other tools write them. Every file is read, refused or named."""

import gzip
import json
import logging
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from monolith_torch import data
from monolith_torch.data.kafka_dump import Manifests
from monolith_torch.encoding import encode
from monolith_torch.errors import InputError, MissingExtraError
from monolith_torch.io import StoragePath
from tests.data.examples import examples, values

COLUMNS = {"ids": ["user"], "labels": ["y"]}


def rows(*users, **more):
    return pa.table({"user": list(users), "y": [1] * len(users), **more})


def users_in(path):
    return sorted(values(examples(data.files(path, **COLUMNS)), "user"))


def copied(folder, url):
    for file in folder.rglob("*"):
        if file.is_file():
            (StoragePath(url) / str(file.relative_to(folder))).write_bytes(file.read_bytes())
    return url


def write_like_athena(folder):
    """The names end in a UUID, so in any hexadecimal digit."""
    for user in range(16):
        pq.write_table(rows(user), folder / f"20240101_120000_00007_abcde_1b2c3d4e-{user:x}")
    (folder / "_SUCCESS").touch()


def test_files_without_a_suffix_are_all_read(tmp_path):
    write_like_athena(tmp_path)
    (tmp_path / "20240101_abcde.gz").write_bytes(gzip.compress(b'{"user": 16, "y": 1}\n'))
    (tmp_path / "part-a").write_text("user,y\n17,1\n")
    (tmp_path / "log.csv.1").write_text("user,y\n18,1\n")
    pq.write_table(rows(19), tmp_path / "part.c000")
    (tmp_path / "export").write_text(json.dumps([{"user": 20, "y": 1}], indent=2))
    assert users_in(tmp_path) == list(range(21))


def test_a_remote_folder_of_athenas_is_all_read(tmp_path, remote):
    write_like_athena(tmp_path)
    assert users_in(copied(tmp_path, remote)) == list(range(16))


def test_every_file_that_is_passed_over_is_named(tmp_path, caplog):
    (tmp_path / "_temporary").mkdir()
    doubtful, harmless = ["_more.csv", "_temporary", "log.xlsx"], [".log.csv.crc", "README.txt", "_SUCCESS"]
    for name in ("log.csv", "_more.csv", "_temporary/0.csv", "log.xlsx", *harmless):
        (tmp_path / name).write_text("user,y\n1,1\n")
    with caplog.at_level(logging.INFO, "monolith_torch"):
        assert users_in(tmp_path) == [1]
    said = {record.levelname: record.getMessage().rpartition(": ")[2] for record in caplog.records}
    assert said == {"WARNING": ", ".join(doubtful) + ".", "INFO": ", ".join(harmless) + "."}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("part-1.orc", r"part-1.orc is data in a form that cannot be read \(.orc\)"),
        ("part-1.csv.zst", r"cannot be read \(.zst\)"),
        (".hoodie/hoodie.properties", "is a Hudi table"),
        ("metadata/v1.metadata.json", "is an Iceberg table"),
    ],
)
def test_a_folder_that_cannot_be_read_rightly_is_refused(tmp_path, name, cause):
    StoragePath(tmp_path / "data" / "part-0.csv").write_bytes(b"user,y\n1,1\n")
    StoragePath(tmp_path / name).write_bytes(b"{}")
    with pytest.raises(InputError, match=cause):
        users_in(tmp_path)


@pytest.fixture
def delta(tmp_path):
    """Of the users 1 to 5, 1 and 4 have been removed."""
    table = tmp_path / "lake" / "table"
    write_deltalake(table, rows(1, 2, 3, day=["a b", "a b", "c/%"]), partition_by=["day"])
    DeltaTable(table).delete("user = 1")
    DeltaTable(table).create_checkpoint()
    write_deltalake(table, rows(4, 5, day=["d", "d"]), mode="append")
    DeltaTable(table).delete("user = 4")
    return table


def commit(table, *actions):
    (table / "_delta_log" / f"{4:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_a_delta_table_gives_only_its_live_rows(delta):
    assert sorted(pq.read_table(delta)["user"].to_pylist()) == [1, 2, 2, 3, 4, 5, 5]
    for path in (delta, delta.parent, delta / "*" / "*.parquet", delta / "**"):
        assert users_in(path) == [2, 3, 5]
    assert users_in(delta / "day=d") == [5]
    (delta / "_delta_log" / f"{0:020}.json").unlink()  # as old commits expire
    assert users_in(shutil.move(delta, delta.with_name("table [1]"))) == [2, 3, 5]


def test_a_remote_delta_table_gives_only_its_live_rows(delta, remote):
    assert users_in(copied(delta, remote)) == [2, 3, 5]


def test_a_delta_table_that_lacks_a_file_or_a_commit_is_refused(delta):
    shutil.rmtree(delta / "day=d")
    with pytest.raises(InputError, match=r"day=d/.* is missing, and the log of the Delta Lake table"):
        users_in(delta)
    (delta / "_delta_log" / f"{2:020}.json").unlink()
    with pytest.raises(InputError, match=r"Delta Lake table .* cannot be read"):
        users_in(delta)


def test_a_delta_table_whose_files_do_not_tell_its_rows_is_refused(delta):
    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    commit(delta, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(InputError, match=r"deletionVectors.*export it as plain Parquet"):
        users_in(delta)
    added = {"partitionValues": {"day": "e"}, "size": 1, "modificationTime": 0, "dataChange": True}
    commit(delta, {"add": {"path": f"file://{delta.parent}/0.parquet", **added}})
    with pytest.raises(InputError, match="files outside its folder"):
        users_in(delta)


def test_a_delta_table_names_its_extra(delta, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(MissingExtraError, match=r"Delta Lake table .* needs the 'delta' extra"):
        users_in(delta)


def test_an_encoded_folder_is_read_by_its_manifest(tmp_path, caplog):
    encode(data.frame(rows(*np.arange(100_001) % 50), **COLUMNS), tmp_path)
    first, *_, last = sorted(tmp_path.glob("part-*"))
    shutil.copy(first, tmp_path / "copy.parquet")
    assert len(data.files(tmp_path)) == 100_001 and "copy.parquet" in caplog.text
    last.unlink()
    for path in (tmp_path, tmp_path / "part-*"):
        with pytest.raises(InputError, match=rf"{last.name} is missing, and .*_manifest.json lists it"):
            data.files(path)


def test_a_dump_is_read_by_its_manifests_however_it_is_named(tmp_path, caplog):
    names = [f"date=2024-01-01/part-{number}-ab.parquet" for number in (1, 2)]
    (tmp_path / "date=2024-01-01").mkdir()
    for user, name in enumerate(names):
        pq.write_table(rows(user), tmp_path / name)
    Manifests(tmp_path).commit(1, "topic", {"0": 1}, names[:1])
    with caplog.at_level(logging.INFO, "monolith_torch"):
        assert users_in(tmp_path) == [0] and "part-2-ab.parquet" in caplog.text
    assert users_in(tmp_path / "date=2024-01-01") == users_in(tmp_path / "*" / "*.parquet") == [0]
