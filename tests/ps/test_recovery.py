"""A server that returns to its snapshot alone."""

import os
import signal

import numpy as np
import psutil
import pytest

import monolith_torch as mt
from monolith_torch.nn.model_tables import store_of
from monolith_torch.ps.recovery import RecoverableStore
from monolith_torch.ps.transport.interface import PeerLostError
from monolith_torch.table.change import Shard
from monolith_torch.table.config import TableConfig
from tests.ps.processes import has_ended
from tests.table.stores import contents, held, make_store, train
from tests.waiting import wait_until


@pytest.fixture
def store(tmp_path):
    store = RecoverableStore(Shard(), tmp_path)
    store.create({"t": TableConfig("t", 3)})
    return store


def snapshot(store, folder, name, full=False):
    store.stage("snapshots", name, full, None)
    return store.upload("snapshots", str(folder))


def test_a_successor_has_the_last_snapshot_and_counts_what_was_lost(store, tmp_path, caplog):
    for name, ids in (("first", [1, 2]), ("second", [2, 3])):
        train(store, ids)
        snapshot(store, tmp_path, name)
    saved = contents(store)
    for ids in ([3, 4, 4], [5]):
        train(store, ids)
    store.stage("deltas", "delta", False, "float32")
    store.upload("deltas", str(tmp_path))
    assert contents(RecoverableStore.recover(tmp_path)) == saved
    assert "returned to second.rows-0-of-1.arrow: 3 updates from 2 pushes were lost" in caplog.text
    assert contents(RecoverableStore.recover(tmp_path)) == saved
    assert "0 updates from 0 pushes" in caplog.text


def test_with_no_snapshot_a_successor_starts_empty(store, tmp_path, caplog):
    train(store, [1, 2])
    assert not held(RecoverableStore.recover(tmp_path))
    assert "had no snapshot, and starts empty: 2 updates" in caplog.text


def test_a_successor_returns_to_the_files_that_the_run_resumed_from(store, tmp_path):
    train(earlier := make_store(), [1, 2])
    store.restore(str(tmp_path), snapshot(earlier, tmp_path, "earlier", full=True))
    train(store, [3])
    assert contents(RecoverableStore.recover(tmp_path)) == contents(earlier)


@pytest.mark.parametrize("dies_before_upload", [False, True])
def test_a_replica_drops_the_rows_that_were_lost(store, tmp_path, dies_before_upload):
    train(store, [1, 2])
    snapshot(store, tmp_path, "first")
    train(store, [3])
    store.stage("deltas", "base", True, "float32")
    (replica := make_store()).restore(str(tmp_path), store.upload("deltas", str(tmp_path)))
    if dies_before_upload:
        store.stage("deltas", "delta", False, "float32")
    successor = RecoverableStore.recover(tmp_path)
    if not dies_before_upload:
        successor.stage("deltas", "delta", False, "float32")
    replica.restore(str(tmp_path), successor.upload("deltas", str(tmp_path)))
    assert held(replica) == {1, 2}


def test_a_successor_that_cannot_read_its_snapshot_leaves_it_to_a_full_restart(store, tmp_path):
    (file,) = snapshot(store, tmp_path, "first")
    (tmp_path / file.name).unlink()
    with pytest.raises(PeerLostError, match=f"{file.name} is missing"):
        RecoverableStore.recover(tmp_path)


@pytest.mark.parametrize("transport", ["rpc", pytest.param("flight", marks=pytest.mark.slow)])
def test_only_the_dead_server_goes_back(tmp_path, transport):
    data = mt.data.frame({"t": np.arange(200), "y": np.arange(200) % 2}, ids=["t"], labels=["y"])
    model = mt.models.DeepFM(data.features, 4)

    def rows_by_shard():
        rows = contents(store_of(model))
        ids = np.array(list(rows))
        return [{id_: rows[id_] for id_ in ids[Shard(index, 2).owns(ids)]} for index in range(2)]

    with mt.local_cluster(model, 2, transport=transport, recovery="shard") as cluster:
        mt.Trainer(model, run_dir=tmp_path, progress=False).fit(data)
        saved = rows_by_shard()
        mt.Trainer(model, progress=False).fit(data)
        latest, pids = rows_by_shard(), cluster.pids
        os.kill(pids[1], signal.SIGKILL)
        wait_until(lambda: cluster.pids[1] != pids[1])
        assert cluster.pids[0] == pids[0]
        assert rows_by_shard() == [latest[0], saved[1]] != latest


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["rpc", "flight"])
def test_without_recovery_a_death_is_an_error_and_the_model_stays_usable(transport, caplog):
    table = mt.DynamicEmbedding(2)
    with pytest.raises(ConnectionError), mt.local_cluster(table, transport=transport) as cluster:
        (server := psutil.Process(cluster.pids[0])).kill()
        wait_until(lambda: has_ended(server))
        len(table)
    assert "rows were lost with a server" in caplog.text
    assert len(table) == 0
