"""What is kept of a run, and going back to it."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pytest

import monolith_torch as mt
from monolith_torch.checkpoint.snapshots import snapshot_log
from monolith_torch.checkpoint.versions.holds import HELD, Holds
from monolith_torch.errors import CorruptFileError, RolledBackError
from monolith_torch.training import run_state
from tests.guard.played import FAULTS
from tests.guard.runs import (
    HISTORY,
    Each,
    auc,
    frame,
    history,
    hold_of,
    played,
    rows,
    same,
    scores,
    trainer_of,
)
from tests.serving.client import serving
from tests.serving.runs import following
from tests.streaming.jobs import call
from tests.streaming.tally import Tally, examples, metrics_of, tallying
from tests.streaming.topics import send
from tests.waiting import wait_until

flipped = FAULTS["flipped labels"]


def test_every_listed_version_loads_as_it_was_served(tmp_path):
    served = {}

    def look(trainer):
        trainer.sync(dense=trainer.step % 3 == 0)
        replica.refresh()
        served[replica.version.number] = scores(replica)

    with following(tmp_path) as replica:
        trainer_of(tmp_path, callbacks=[Each(look)]).fit(history())
    listed = mt.versions(tmp_path)
    kept = [number for number in listed.version if number in served]
    assert len(kept) >= 10 and listed.version.is_monotonic_increasing and listed.auc.iloc[-1] > 0.6
    for number in kept:
        np.testing.assert_array_equal(scores(mt.load(tmp_path, version=number)), served[number])
    with serving(tmp_path, version=kept[2]) as client:
        trainer_of(tmp_path, resume=True, sync_every=1).fit(frame(rows(0, 2)))
        assert client.get("/healthz").json()["version"] == kept[2]
    for bad, message in ((10**6, "has no version 1000000"), ("latest", "whole number")):
        with pytest.raises(mt.InputError, match=message):
            mt.load(tmp_path, version=bad)
        with pytest.raises(mt.InputError, match=message):
            mt.rollback(tmp_path, bad)
    assert not hold_of(tmp_path).number


def test_snapshots_thin_out_with_age(tmp_path, monkeypatch):
    """One each 22 minutes, for 62 hours."""
    began, clock, counts = datetime.now(UTC), itertools.count(), []
    monkeypatch.setattr(
        run_state, "datetime", SimpleNamespace(now=lambda _: began + timedelta(minutes=22 * next(clock)))
    )
    trainer = trainer_of(tmp_path, guard=False).fit(history().head(100))
    with trainer._checkpoints.writing():
        for _ in range(170):
            trainer.save()
            counts.append(len(snapshot_log(tmp_path).names()))
    times = mt.versions(tmp_path).time.map(datetime.fromisoformat)
    hours = [(times.max() - each).total_seconds() / 3600 for each in times]
    assert max(counts) <= 12
    assert all(any(low <= each <= high for each in hours) for low, high in ((0.1, 1), (1, 3), (24, 48)))
    assert all(mt.load(tmp_path, version=number) for number in mt.versions(tmp_path).version)


def test_a_rollback_with_skip_loses_no_good_example(tmp_path):
    parts = rows(0, 10), flipped(rows(10, 40)).slice(300, 29_400), rows(40, 70)
    trainer_of(tmp_path, sync_every=2).fit(history()).fit_online(played(*parts[:2], rows(40, 44)), drain=True)
    good = mt.load(tmp_path)
    assert mt.rollback(tmp_path, skip=True) == hold_of(tmp_path).version
    trainer = trainer_of(tmp_path, sync_every=2, resume=True).fit(history())
    assert hold_of(tmp_path).is_on
    trainer.fit_online(stream := played(*parts), drain=True)
    [(_, start, stop)] = stream.skipped
    assert 10_000 <= start <= 12_000 and 37_000 <= stop <= 39_400
    assert trainer.metrics["examples"] == HISTORY + sum(map(len, parts)) - (stop - start)
    assert not hold_of(tmp_path).is_on and auc(mt.load(tmp_path)) > auc(good)


@pytest.mark.parametrize("guard", [True, False])
def test_a_running_trainer_goes_back_and_ends_as_one_that_never_did(tmp_path, guard):
    steps = []

    def order(trainer):
        steps.append(trainer.step)
        if len(steps) == 32:
            mt.rollback(
                tmp_path / "back",
                int(mt.versions(tmp_path / "back").query("kind == 'snapshot'").version.iloc[-1]),
            )
            wait_until(lambda: trainer._guard.keeper.has_news)

    for name, callbacks in (("back", [Each(order)]), ("plain", [])):
        trainer = trainer_of(tmp_path / name, guard=guard, callbacks=callbacks).fit(history())
        trainer.fit_online(played(rows(0, 30)), drain=True)
    assert steps[32:].count(21) == 1 and not hold_of(tmp_path / "back").is_on
    assert same(mt.load(tmp_path / "back"), mt.load(tmp_path / "plain"))


def test_a_rollback_without_skip_does_not_serve_the_bad_stretch_again(tmp_path):
    stream = played(rows(0, 10), flipped(rows(10, 40)))
    trainer = trainer_of(tmp_path, sync_every=1).fit(history()).fit_online(stream, drain=True)
    number = mt.rollback(tmp_path)
    trainer.fit_online(stream, drain=True)
    assert (hold_of(tmp_path).state, hold_of(tmp_path).version) == (HELD, number)


def test_a_skip_can_be_taken_back_and_a_damaged_snapshot_leads_to_no_held_one(tmp_path):
    stream = rows(0, 3), flipped(rows(3, 30))
    trainer_of(tmp_path).fit(history()).fit_online(played(*stream), drain=True)
    number = mt.rollback(tmp_path, skip=True)
    assert trainer_of(tmp_path, resume=True).fit_online(played(*stream), drain=True).step < 30
    mt.rollback(tmp_path, number)
    assert trainer_of(tmp_path, resume=True).fit_online(played(*stream), drain=True).step == 50
    mt.rollback(tmp_path)
    # It need not read that topic again.
    trainer_of(tmp_path, resume=True).fit(frame(rows(30, 40)))
    assert not hold_of(tmp_path).is_on
    for path in (tmp_path / "snapshots").glob("*.dense.*"):
        if int(path.name[:10]) >= hold_of(tmp_path).first:
            path.write_bytes(b"")
    assert same(mt.load(tmp_path), mt.load(tmp_path, version=number))


def test_replicas_follow_a_trainer_that_goes_on_after_a_promotion(tmp_path):
    trainer = trainer_of(tmp_path, sync_every=1).fit(history()).fit(frame(flipped(rows(0, 5))))
    mt.promote(tmp_path)
    with following(tmp_path) as replica:
        trainer.sync()
        replica.refresh()
        assert replica.version.number == mt.versions(tmp_path).query("kind == 'delta'").version.max()


def test_a_trainer_that_cannot_go_back_so_far_says_so(tmp_path):
    trainer = trainer_of(tmp_path).fit(history())
    first = mt.load(tmp_path)
    trainer.fit(frame(rows(0, 3)))
    mt.rollback(tmp_path, int(mt.versions(tmp_path).version.iloc[0]))
    with pytest.raises(RolledBackError, match="resume=True"):
        trainer.fit(frame(rows(3, 6)))
    assert trainer_of(tmp_path, resume=True).step == 20
    assert same(mt.load(tmp_path), first) and not hold_of(tmp_path).is_on


def test_a_running_trainer_is_promoted(tmp_path):
    stop = threading.Event()
    trainer = trainer_of(tmp_path, sync_every="0.05s", stop=stop).fit(history())
    with ThreadPoolExecutor() as pool, following(tmp_path) as replica:
        training = pool.submit(trainer.fit_online, played(flipped(rows(0, 40))))
        try:
            wait_until(lambda: trainer.step == 60 and hold_of(tmp_path).is_on)
            mt.promote(tmp_path)
            wait_until(lambda: replica.refresh() or replica.version.step == 60)
        finally:
            stop.set()
        training.result()
    assert not hold_of(tmp_path).is_on


def test_a_stretch_of_a_topic_is_skipped_between_two_versions(tmp_path, new_topic):
    topic, records = new_topic(partitions=2), examples(range(400))
    settings = tallying(tmp_path) | {"schedule": "online", "schedule.stream": topic, "schedule.drain": True}
    ends = []
    for part in (records[:100], records[100:200], records[200:300]):
        send(topic, part)
        call("train", settings | {"resume": True, "snapshots_kept": 9})
        ends.append(int(mt.versions(tmp_path).version.iloc[-1]))
    call("rollback", {"run_dir": tmp_path, "to": ends[0], "skip": ends[1]})
    send(topic, records[300:])
    call("train", settings | {"resume": True})
    chances = mt.load(tmp_path, model=Tally).predict(records)
    wanted = [0 if 100 <= n < 200 else 2 * record["click"] - 1 for n, record in enumerate(records)]
    np.testing.assert_allclose(np.log(chances / (1 - chances)), wanted, atol=1e-3)
    assert metrics_of(tmp_path)["examples"] == 300


def test_of_two_who_change_a_hold_one_wins(tmp_path):
    holds = Holds(tmp_path)
    first = holds.change(before := holds.current(), HELD, "one", version=1)
    assert holds.change(before, HELD, "other", version=2) is None and holds.current() == first
    (tmp_path / "holds" / "0000000002").write_text("{")
    with pytest.raises(CorruptFileError, match="whether the run is held"):
        mt.load(tmp_path)
