"""What every file system must do alike."""

import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

import monolith_torch as mt
from monolith_torch.errors import InputError, MissingExtraError, StorageError
from monolith_torch.io import StoragePath
from tests.training.runs import assert_same_weights, deepfm, stream, trainer_of

ODD_NAMES = ["run[1]", "run1", "a b+c", "50%25", "what?", "#1", "*", "é=1"]


def check_files(root):
    assert not root.exists() and root.entries() == {}
    for name in ODD_NAMES:
        (root / name / name).write_bytes(b"old")
        (root / name / name).write_bytes(name.encode())
        assert (root / name / name).claim(b"too late") == name.encode()
    assert root.entries() == dict.fromkeys(ODD_NAMES, True)
    assert [(root / name / name).read_bytes().decode() for name in ODD_NAMES] == ODD_NAMES
    for name in ("run[1]", "*"):
        (root / name).remove_tree()
    assert root.walk() == sorted(f"{name}/{name}" for name in ODD_NAMES if name not in ("run[1]", "*"))

    file = pickle.loads(pickle.dumps(root / "log"))
    for line in (b"a\n", b"b\n"):
        with file.append() as stream:
            stream.write(line)
    with pytest.raises(ZeroDivisionError), file.create() as stream:
        stream.write(b"half")
        raise ZeroDivisionError
    assert file.read_bytes() == b"a\nb\n" and file.entries() == {}
    assert [name for name, is_folder in root.entries().items() if not is_folder] == ["log"]
    file.remove()
    file.remove()
    with pytest.raises(FileNotFoundError):
        file.read_bytes()


def test_local_names_are_literal_and_files_are_whole(tmp_path):
    check_files(StoragePath(tmp_path / "folder"))


def test_of_many_who_claim_a_file_one_wins_and_all_learn_which(tmp_path):
    contents = [bytes([number]) * 1000 for number in range(16)]
    with ThreadPoolExecutor(len(contents)) as threads:
        (winner,) = set(threads.map(StoragePath(tmp_path / "claim").claim, contents))
    assert winner in contents and os.listdir(tmp_path) == ["claim"]


def test_a_file_is_synced_before_it_takes_its_name_and_its_folder_after(tmp_path, monkeypatch):
    file, synced = tmp_path / "file", []
    monkeypatch.setattr(os, "fsync", lambda opened: synced.append((os.fstat(opened).st_ino, file.exists())))
    StoragePath(file).write_bytes(b"whole")
    assert synced == [(file.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_remote_names_are_literal_and_files_are_whole(remote):
    check_files(StoragePath(remote))


def test_a_run_with_brackets_is_saved_and_overwritten_and_spares_its_neighbour(remote):
    data, neighbour = stream(200), StoragePath(remote) / "run1" / "metrics.json"
    neighbour.write_bytes(b"{}")
    trainer_of(deepfm(data), run_dir=f"{remote}/run[1]", sync_every="1h").fit(data, epochs=2)
    second = trainer_of(deepfm(data), run_dir=f"{remote}/run[1]", overwrite=True).fit(data)
    resumed = trainer_of(deepfm(data), run_dir=f"{remote}/run[1]", resume=True)
    assert resumed.metrics["examples"] == 200 and neighbour.read_bytes() == b"{}"
    assert_same_weights(resumed.model, second.model)


def test_criteos_plain_files_are_read_in_place(remote, monkeypatch):
    monkeypatch.setattr("monolith_torch.data.datasets.criteo._BLOCK_BYTES", 2000)
    lines = ["\t".join([str(row % 2), *[str(row)] * 13, *["ab"] * 26]) + "\n" for row in range(50)]
    (StoragePath(remote) / "day_0").write_bytes("".join(lines).encode())
    assert mt.data.criteo(remote).to_frame()["I13"].tolist() == list(range(50))


@pytest.mark.parametrize(
    ("url", "module", "advice"),
    [
        ("s3://bucket/a", "s3fs", "s3:// needs the 's3' extra"),
        ("s3a://bucket/a", "s3fs", "s3a:// needs the 's3' extra"),
        ("gs://bucket/a", "gcsfs", "gs:// needs a package .* gcsfs"),
        ("hdfs://127.0.0.1:1/a", "hdfs_native.fsspec", "hdfs:// needs the 'hdfs' extra"),
    ],
)
def test_a_missing_client_is_named(monkeypatch, url, module, advice):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "monolith_torch.io.hadoop", False)
    for scheme in ("s3", "gs"):
        monkeypatch.delitem(sys.modules[fsspec.get_filesystem_class.__module__]._registry, scheme, False)
    with pytest.raises(MissingExtraError, match=advice):
        StoragePath(url)


@pytest.mark.parametrize(("url", "cause"), [("s4://a/b", "s4://a/b: Protocol"), ("s3:///a", "no bucket")])
def test_a_wrong_url_is_bad_input(url, cause):
    with pytest.raises(InputError, match=cause):
        StoragePath(url)


def test_a_password_is_not_shown():
    assert str(StoragePath("webhdfs://me:secret@127.0.0.1:1/a") / "b") == "webhdfs://me@127.0.0.1:1/a/b"


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
def test_a_full_disk_is_a_storage_error():
    full = pytest.raises(StorageError, match="/dev/full cannot be written: No space left")
    with full, StoragePath("/dev/full").append() as file:
        file.write(b"x")
