import json
import resource
import shutil
import socket
from contextlib import contextmanager

import pytest
import torch

import monolith_torch as mt
from monolith_torch.checkpoint import tensor_file
from monolith_torch.checkpoint.manifests import write_manifest
from monolith_torch.checkpoint.snapshots import latest_snapshot
from tests.training.runs import assert_same_weights, deepfm, stream, trainer_of


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run with a snapshot after each of its twelve steps."""
    folder, data = tmp_path_factory.mktemp("run"), stream(1200)
    trainer = trainer_of(deepfm(data, max_rows=100), run_dir=folder)
    for part in data.slices(12):
        trainer.fit(part)
    return folder, trainer.model


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "run")


def test_most_snapshots_are_increments_and_old_ones_go(original):
    folder, model = original
    summaries = [json.loads(path.read_text())["summary"] for path in sorted(folder.glob("snapshots/*.json"))]
    assert [(summary["step"], summary["full"]) for summary in summaries] == [
        (8, False),
        (11, False),
        (12, False),
    ]
    assert len(latest_snapshot(folder).rows) == 4
    assert_same_weights(mt.load(folder).model, model)


@pytest.mark.parametrize("damage", ["flipped", "truncated", "missing"])
@pytest.mark.parametrize(("which", "step"), [("manifest", 11), ("dense", 11), ("increment", 11), ("base", 8)])
def test_a_damaged_file_is_named_and_the_last_whole_snapshot_used(run, caplog, damage, which, step):
    newest = latest_snapshot(run)
    files = {"dense": newest.parts["dense"], "increment": newest.rows[-1], "base": newest.rows[0]}
    path = run / "snapshots" / files.get(which, newest).name
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= damage == "flipped"
    path.write_bytes(content[:-9] if damage == "truncated" else content)
    if damage == "missing":
        path.unlink()
    resumed = trainer_of(deepfm(stream(), max_rows=100), run_dir=run, resume=True)
    assert resumed.metrics["examples"] == 100 * step
    assert (path.name in caplog.text) == ((which, damage) != ("manifest", "missing"))


def test_with_no_whole_snapshot_a_run_does_not_start_afresh(run):
    for path in run.glob("snapshots/*dense*"):
        path.write_bytes(b"")
    with pytest.raises(mt.InputError, match="No intact snapshot is left"):
        trainer_of(deepfm(stream()), run_dir=run, resume=True)


def test_a_file_server_that_is_down_is_not_an_empty_folder(no_retries):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match="refused"):
            latest_snapshot(f"webhdfs://127.0.0.1:{silent.getsockname()[1]}/run")


@contextmanager
def files_limited_to(size):
    """Writes past `size` fail in the kernel, as on a full disk."""
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, earlier[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)


@pytest.mark.parametrize("hidden", [[8], [200, 200]], ids=["while staging rows", "while uploading"])
def test_a_full_disk_fails_the_snapshot_and_loses_nothing(tmp_path, hidden):
    first, second = stream().split_by_time(0.5)
    model = mt.models.DeepFM(first.features, dim=4, hidden=hidden)
    trainer = trainer_of(model).fit(first)
    trainer.save(tmp_path)
    before = sorted(tmp_path.glob("snapshots/*"))
    trainer.fit(second)
    with files_limited_to(2000 if hidden == [8] else 150_000), pytest.raises(OSError, match="too large"):
        trainer.save(tmp_path)
    assert sorted(tmp_path.glob("snapshots/*")) == before
    assert latest_snapshot(tmp_path).step == 20
    trainer.save(tmp_path)
    assert_same_weights(mt.load(tmp_path).model, model)


def test_a_later_format_asks_for_an_upgrade(run):
    write_manifest(f"{run}/snapshots", 99, 3, {})
    with pytest.raises(mt.InputError, match=r"format 3.*upgrade"):
        mt.load(run)


def test_nested_state_is_stored_without_pickles():
    state = {"a": {0: torch.arange(3), "b.c": [1.5, None]}, "a.0": torch.ones(2, dtype=torch.bfloat16)}
    torch.testing.assert_close(tensor_file.from_bytes(tensor_file.to_bytes(state)), state)
    with pytest.raises(mt.InputError, match=r"a\.0 is a object"):
        tensor_file.to_bytes({"a": [object()]})
