import json
import socket

import pytest

from monolith_torch.data.kafka_dump import Manifests, pin_dump
from monolith_torch.errors import CorruptFileError, TakenOverError, TransientError
from monolith_torch.io.backends import S3


def name(number):
    return f"date=2024-01-01/part-{number:010}-0a.parquet"


def write_manifests(url, count):
    manifests = Manifests(url)
    for number in range(1, count + 1):
        manifests.commit(number, "examples", {"examples/0": 10 * number}, [name(number)])
    return manifests


def test_any_manifest_pins_the_files_up_to_it_and_all_stay_small(tmp_path):
    write_manifests(tmp_path, 128)
    for number in range(1, 129):
        pinned = pin_dump(tmp_path, number)
        assert pinned.files == tuple(f"{tmp_path}/{name(n)}" for n in range(1, number + 1))
        assert pinned.position == {"examples/0": 10 * number}
    assert pin_dump(tmp_path) == pinned
    stored = sum(len(json.loads(path.read_text())["files"]) for path in (tmp_path / "_manifests").iterdir())
    assert stored == 128 * (1 + 7 / 2)


def test_other_paths_are_not_dumps(tmp_path):
    (tmp_path / "log.csv").write_text("a\n")
    for path in tmp_path, tmp_path / "log.csv", tmp_path / "*.csv", tmp_path / "absent":
        assert pin_dump(path) is None


def test_a_server_that_is_down_does_not_pass_for_a_folder_without_a_dump(no_retries):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        with pytest.raises(TransientError, match="Connection refused"):
            pin_dump(f"webhdfs://127.0.0.1:{refusing.getsockname()[1]}/examples")


@pytest.mark.parametrize(
    "content",
    [None, "{", '{"format": 2}', '{"format": 1, "topic": "t", "position": {}, "files": ["../x.parquet"]}'],
)
def test_a_damaged_manifest_is_named(tmp_path, content):
    write_manifests(tmp_path, 3)
    path = tmp_path / "_manifests" / "0000000002.json"
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(CorruptFileError, match="manifest 2 cannot be read"):
        pin_dump(tmp_path)


def check_the_second_writer_fails(url):
    manifests = write_manifests(url, 1)
    with pytest.raises(TakenOverError):
        manifests.commit(1, "examples", {"examples/0": 99}, [])
    assert pin_dump(url).files == (f"{url}/{name(1)}",)
    assert len(manifests.folder.entries()) == 1


def test_of_two_writers_of_a_local_manifest_the_second_fails(tmp_path):
    check_the_second_writer_fails(tmp_path)


def test_of_two_writers_of_a_remote_manifest_the_second_fails(remote):
    check_the_second_writer_fails(f"{remote}/dump[1]")


def test_a_bucket_decides_between_two_writers_that_both_found_the_name_free(bucket, monkeypatch):
    exists = S3.exists

    def overtaken(backend, path):
        monkeypatch.undo()
        found = exists(backend, path)
        write_manifests(bucket, 1)
        return found

    monkeypatch.setattr(S3, "exists", overtaken)
    with pytest.raises(TakenOverError):
        Manifests(bucket).commit(1, "examples", {"examples/0": 99}, [])
    assert pin_dump(bucket).position == {"examples/0": 10}
