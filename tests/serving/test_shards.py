from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pytest

import monolith_torch as mt
from monolith_torch.ps.calls import Caller
from monolith_torch.ps.transport.flight import Credentials, FlightTransport
from monolith_torch.serving.replica.follower import Follower
from monolith_torch.serving.replica.replica import Replica
from monolith_torch.serving.shards import recent
from monolith_torch.serving.shards.shard import shard_server
from monolith_torch.serving.shards.shard_follower import ShardFollower
from monolith_torch.table.change import Shard
from monolith_torch.table.store import TableIds
from tests.serving.client import PREDICT, serving, step_of
from tests.serving.runs import (
    FORGETFUL,
    PROBE,
    clicks,
    new_model,
    new_trainer,
    predictions_of,
    rows_of,
    store_in,
)
from tests.serving.telltale import IDS, Telltale, TelltaleRun
from tests.waiting import wait_until

OPEN = Credentials()


def shard(run_dir, index, count, port=0, credentials=OPEN):
    return shard_server(run_dir, Shard(index, count), "127.0.0.1", port, credentials, 0.01)


@contextmanager
def shards(run_dir, count, **options):
    with ExitStack() as stack:
        yield [stack.enter_context(shard(run_dir, index, count, **options)) for index in range(count)]


def held_at(versions, key, table):
    ids = np.arange(500)
    (pulled,) = versions.pull(key, [TableIds((table,), np.array([0, len(ids)]), ids)])
    return dict(zip(ids[pulled.found].tolist(), pulled.rows[pulled.found].tolist(), strict=True))


def test_a_shard_reads_its_own_rows_as_of_each_recent_version(tmp_path, monkeypatch):
    monkeypatch.setattr(recent, "_KEPT_SECONDS", 3600)
    trainer, versions, own, expected = (
        new_trainer(tmp_path, new_model(**FORGETFUL)),
        recent.RecentVersions(),
        Shard(1, 3),
        {},
    )
    follower = Follower(tmp_path, versions, own)
    for part in range(9):
        if part == 6:
            trainer = new_trainer(tmp_path, new_model(**FORGETFUL), resume=True)
        trainer.fit(clicks(part))
        follower.refresh()
        versions.forget_unneeded()
        expected[versions.keys(None)[-1]] = rows_of(store_in(trainer))
    assert len(expected) == 9
    for key, tables in expected.items():
        for table, rows in tables.items():
            assert held_at(versions, key, table) == {
                id: rows[id] for id in rows if own.owns(np.array([id]))[0]
            }


@pytest.mark.parametrize("bound", ["_KEPT_SECONDS", "_LEAST_UNDO_BYTES"])
def test_old_versions_are_let_go(tmp_path, monkeypatch, bound):
    monkeypatch.setattr(recent, bound, 0)
    run, versions = TelltaleRun(tmp_path), recent.RecentVersions()
    follower = Follower(tmp_path, versions, Shard())
    follower.refresh()
    (first,) = versions.keys(None)
    for _ in range(8):
        run.advance()
        follower.refresh()
        versions.forget_unneeded()
    assert versions.keys(None)[-1][1] == 9 and len(versions.keys(None)) < 5
    with pytest.raises(ConnectionError, match="version 1 is not loaded"):
        held_at(versions, first, "a")


def test_a_prediction_sees_one_version_while_shards_move_on(tmp_path):
    run, replica = TelltaleRun(tmp_path), Replica("the shards", Telltale, False)
    with shards(tmp_path, 3) as addresses, closing(FlightTransport(addresses, OPEN, 60)) as transport:
        follower = ShardFollower(Caller(transport, 3), replica)

        def is_whole_and_current():
            assert replica.loaded.predictor.predict({"a": IDS, "b": IDS}).all()
            follower.refresh()
            return replica.version.step == run.step

        follower.refresh()
        for number in range(12):
            run.advance()
            run.restart() if number % 4 == 3 else run.advance()
            wait_until(is_whole_and_current)


def test_one_shard_restarts_alone(tmp_path):
    trainer = new_trainer(tmp_path).fit(clicks(0))

    def assert_serves(step):
        wait_until(lambda: step_of(client) == step)
        outputs = client.post(PREDICT, json={"inputs": PROBE}).json()["outputs"]
        np.testing.assert_array_equal(np.float32(outputs), predictions_of(trainer))

    with shard(tmp_path, 0, 2) as first, ExitStack() as restarted:
        second = restarted.enter_context(shard(tmp_path, 1, 2))
        with serving(None, shards=[first, second]) as client:
            assert_serves(2)
            restarted.close()
            refused = client.post(PREDICT, json={"inputs": PROBE})
            assert refused.status_code == 503 and second in refused.json()["error"]
            trainer.fit(clicks(1))
            restarted.enter_context(shard(tmp_path, 1, 2, port=int(second.split(":")[1])))
            assert_serves(4)


def test_shards_out_of_order_or_a_wrong_token_are_named(tmp_path):
    trainer, secret = new_trainer(tmp_path, sync_every=None).fit(clicks(0)), Credentials("secret")
    with shards(tmp_path, 2, credentials=secret) as addresses:
        for listed, credentials, cause in [
            (addresses[::-1], secret, "shard=1/2 is listed where shard=0/2 belongs"),
            (addresses[:1], secret, "shard=0/2 is listed where shard=0/1 belongs"),
            (addresses, OPEN, "refused the token"),
        ]:
            with pytest.raises(mt.InputError, match=cause):
                serving(None, shards=listed, credentials=credentials).__enter__()
        with serving(None, shards=addresses, credentials=secret) as client:
            outputs = client.post(PREDICT, json={"inputs": PROBE}).json()["outputs"]
    np.testing.assert_array_equal(np.float32(outputs), predictions_of(trainer))
