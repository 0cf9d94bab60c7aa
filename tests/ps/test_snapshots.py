"""The trainer on shards: the same result as in one process, and snapshots that fit any number of shards."""

import threading
from contextlib import nullcontext

import pytest
import torch

import monolith_torch as mt
from monolith_torch.checkpoint.snapshots import require_snapshot
from monolith_torch.errors import CorruptFileError
from monolith_torch.nn.model_tables import attach
from tests.fault_drill import saved_state
from tests.ps.servers import new_shards, sharded

HISTORY, TEST = mt.data.synthetic(6000).split_by_time(0.8)
TABLE = {"admit_probability": 0.7, "expire_after": "3d"}


def train(run_dir, servers, stop_after=None, **options):
    torch.manual_seed(0)
    model, stop, steps = mt.models.DeepFM(HISTORY.features, 4, table=TABLE), threading.Event(), []
    model.register_forward_hook(
        lambda *_: steps.append(1) or (stop.set() if len(steps) == stop_after else None)
    )
    with sharded(servers, only_client=True) if servers else nullcontext() as store:
        if store:
            attach(model, store)
        trainer = mt.Trainer(model, run_dir=run_dir, batch_size=256, progress=False, stop=stop, **options)
        return trainer.fit(HISTORY).evaluate(TEST)


@pytest.fixture(scope="module")
def in_one_process(tmp_path_factory):
    metrics = train(folder := tmp_path_factory.mktemp("run"), servers=0)
    assert all(
        table["expired"] and table["refused"] for table in require_snapshot(folder).summary["tables"].values()
    )
    return metrics, saved_state(folder)


@pytest.mark.parametrize("servers", [1, 2, 3])
def test_servers_change_no_row_and_no_metric(tmp_path, in_one_process, servers):
    assert (train(tmp_path, servers), saved_state(tmp_path)) == in_one_process


@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 0), (0, 3), (1, 2)])
def test_a_run_goes_on_with_another_number_of_servers(tmp_path, in_one_process, before, after):
    train(tmp_path, before, stop_after=9, snapshot_every=2)
    snapshot = require_snapshot(tmp_path)
    assert snapshot.step == 10  # the next step had been agreed on
    assert not snapshot.summary["full"]
    assert (train(tmp_path, after, resume=True), saved_state(tmp_path)) == in_one_process


def test_overlap_learns_as_much(tmp_path, in_one_process):
    assert train(tmp_path, 2, overlap=True)["auc"] == pytest.approx(in_one_process[0]["auc"], abs=0.01)
    assert saved_state(tmp_path)["rows"] != in_one_process[1]["rows"]


def test_a_corrupt_shard_file_is_named_and_passed_over(tmp_path, in_one_process, caplog):
    train(tmp_path, 2, stop_after=9, snapshot_every=2)
    snapshot = require_snapshot(tmp_path)
    path = tmp_path / "snapshots" / snapshot.rows[-1].name
    path.write_bytes(path.read_bytes()[:-100])
    with sharded(2) as store, pytest.raises(CorruptFileError, match=rf"{path.name} is corrupt.*on server 1"):
        attach(mt.models.DeepFM(HISTORY.features, 4, table=TABLE), store)
        store.restore(snapshot.folder, snapshot.rows)
    assert (train(tmp_path, 2, resume=True), saved_state(tmp_path)) == in_one_process
    assert f"{path.name} is corrupt" in caplog.text


@pytest.mark.parametrize("method", ["stage", "upload"])
def test_one_server_with_a_full_disk_fails_one_snapshot(tmp_path, in_one_process, caplog, method):
    shards, calls = new_shards(2), []
    original = getattr(shards[1], method)

    def full_the_second_time(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            with open("/dev/full", "wb", buffering=0) as disk:
                disk.write(b"rows")
        return original(*arguments)

    setattr(shards[1], method, full_the_second_time)
    assert (train(tmp_path, shards, snapshot_every=1), saved_state(tmp_path)) == in_one_process
    assert "the earlier ones are intact: [Errno 28] No space left on device (on server 1)" in caplog.text


@pytest.mark.slow
def test_shards_write_to_hdfs_and_read_from_it(hdfs, in_one_process):
    train(run_dir := f"{hdfs.url}/sharded-run", 3, stop_after=9, snapshot_every=2)
    assert (train(run_dir, 2, resume=True), saved_state(run_dir)) == in_one_process
