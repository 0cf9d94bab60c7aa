"""The record of change: journals, staged files, restoring and resharding."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monolith_torch.errors import CorruptFileError, InputError
from monolith_torch.table import codec
from monolith_torch.table.change import Change, Shard
from monolith_torch.table.config import EXACT, TableConfig
from monolith_torch.table.local_store import LocalStore
from tests.table.stores import EDITS, batch_of, contents, edit, held, make_store, push_for, train

ACTIONS = st.sampled_from([*EDITS, "snapshot", "delta"])
HISTORIES = st.lists(st.tuples(ACTIONS, st.lists(st.integers(0, 50), max_size=15)), max_size=30)


def save(store, folder, name, consumer="snapshots", full=False, precision=None):
    store.stage(consumer, name, full, precision)
    return list(store.upload(consumer, str(folder)))


def changes_in(folder, files):
    return [item for file in files for item in file.read(str(folder)) if isinstance(item, Change)]


def shards_of(store, count):
    return [LocalStore(store.configs, Shard(index, count)) for index in range(count)]


@settings(max_examples=25)
@given(history=HISTORIES)
def test_two_consumers_each_rebuild_the_table_from_their_own_changes(tmp_path_factory, history):
    folder = tmp_path_factory.mktemp("changes")
    store = make_store(min_count=2, max_rows=25, expire_after=6)
    follower, restored, files = make_store(), LocalStore(store.configs), []
    for step, (action, ids) in enumerate([*history, ("delta", []), ("snapshot", [])]):
        if action in EDITS:
            edit(store, action, ids, step)
        elif action == "snapshot":
            files += save(store, folder, str(step))
        else:
            follower.restore(str(folder), save(store, folder, str(step), "serving", precision="float32"))
            assert contents(follower, parts=["weights"]) == contents(store, parts=["weights"])
    restored.restore(str(folder), files)
    assert contents(restored) == contents(store)


def test_an_increment_holds_only_what_changed(tmp_path):
    store = make_store()
    train(store, np.arange(100))
    save(store, tmp_path, "0")
    for _ in range(3):
        train(store, [5, 6, 200])
    store.remove("t", np.array([6, 7, 999]))
    store.pull([batch_of([8, 300])], True)
    (change,) = changes_in(tmp_path, save(store, tmp_path, "1"))
    assert (change.ids.tolist(), change.removed.tolist(), change.replaces) == ([5, 200], [6, 7], None)
    assert changes_in(tmp_path, save(store, tmp_path, "2")) == []


def test_a_long_increment_outgrows_the_log_and_loses_nothing(tmp_path):
    store = make_store()
    train(store, np.arange(40_000))
    save(store, tmp_path, "0")
    for start in range(0, 20_000, 250):
        train(store, np.arange(start, start + 500))
    (change,) = changes_in(tmp_path, save(store, tmp_path, "1"))
    assert change.ids.tolist() == list(range(20_250))


@pytest.mark.parametrize("cause", ["backlog", "forget", "asked"])
def test_a_full_export_replaces_what_a_reader_has(tmp_path, cause):
    store, follower = make_store(max_rows=10), make_store()
    train(store, np.arange(10))
    follower.restore(str(tmp_path), save(store, tmp_path, "0"))
    if cause == "forget":
        store.forget("snapshots")
    train(store, np.arange(10, 9000 if cause == "backlog" else 12))
    files = save(store, tmp_path, "1", full=cause == "asked")
    assert [(len(c.ids), len(c.removed), c.replaces) for c in changes_in(tmp_path, files)] == [
        (10, 0, Shard())
    ]
    follower.restore(str(tmp_path), files)
    assert contents(follower) == contents(store)


def test_training_between_stage_and_upload_goes_to_the_next_file(tmp_path):
    store, restored = make_store(), make_store()
    train(store, [1, 2, 3])
    staged = contents(store)
    store.stage("snapshots", "0", True, None)
    train(store, [2, 4])
    restored.restore(str(tmp_path), store.upload("snapshots", str(tmp_path)))
    assert contents(restored) == staged
    restored.restore(str(tmp_path), save(store, tmp_path, "1"))
    assert contents(restored) == contents(store)


@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_a_restored_store_goes_on_exactly_as_the_original(tmp_path, policy):
    options = {"min_count": 3, "sketch_bytes": 1024, "admit_probability": 0.7, "max_rows": 30}
    store, restored = (make_store(eviction=policy, expire_after=2, **options) for _ in range(2))
    for step, ids in enumerate(np.random.default_rng(0).zipf(1.2, (80, 150))):
        if step == 40:
            restored.restore(str(tmp_path), save(store, tmp_path, "0"))
        for each in (store, restored) if step >= 40 else (store,):
            train(each, ids, clock=1000 * step)
            each.expire(["t"], 1000 * step)
    assert contents(restored) == contents(store)
    ours, theirs = (each.stats(["t"])["t"] for each in (restored, store))
    assert all(ours[name] == theirs[name] > 0 for name in ("admitted", "refused", "expired", "evicted"))


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1), (2, 3), (2, 2)])
def test_resharding_routes_every_row_anew(tmp_path, caplog, before, after):
    old, new = shards_of(make_store(min_count=2), before), shards_of(make_store(min_count=2), after)
    files = []
    for step, ids in enumerate([np.arange(300).repeat(2), np.arange(290, 320).repeat(2)]):
        for shard in old:
            train(shard, ids[shard.shard.owns(ids)], clock=step)
            shard.remove("t", np.array([step, 50 + step]))
            files += save(shard, tmp_path, str(step))
    for shard in new:
        shard.restore(str(tmp_path), files)
        assert shard.shard.owns(shard.ids("t")).all()
    assert contents(*new) == contents(*old)
    assert sum(shard.stats(["t"])["t"]["admitted"] for shard in new) == 320
    assert not caplog.text


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1), (2, 3), (2, 29), (29, 2)])
def test_resharding_keeps_every_count(tmp_path, before, after):
    old, new = shards_of(make_store(min_count=3), before), shards_of(make_store(min_count=3), after)
    files = []
    for step, ids in enumerate([np.arange(900), np.arange(600), np.arange(30)]):
        for shard in old:
            train(shard, ids[shard.shard.owns(ids)])
            files += save(shard, tmp_path, str(step))
    for shard in new:
        shard.restore(str(tmp_path), files)
    if after < 29:
        assert sum(len(shard.tables["t"].counts) for shard in new) == 870
    for shard in new:
        train(shard, np.flatnonzero(shard.shard.owns(np.arange(1200))))
    assert set().union(*map(held, new)) == set(range(600))


def test_counts_load_into_a_smaller_bound_or_another_threshold():
    store, small = make_store(min_count=9), make_store(min_count=2, sketch_bytes=4000)
    train(store, np.arange(5000).repeat(8))
    small.load(store.export("t"))
    assert small.tables["t"].counts.nbytes <= 4000
    assert len(small.tables["t"].counts) == 600
    train(small, np.arange(5000))
    assert len(held(small)) == 450  # the oldest quarter made room for this step


def test_an_increment_holds_only_the_counts_that_changed(tmp_path):
    store, restored = make_store(min_count=2), make_store(min_count=2)
    train(store, np.arange(100_000))
    files = save(store, tmp_path, "0")
    train(store, [5, -1])
    save(store, tmp_path, "delta", "serving", precision="float32")
    list(store.export("t"))
    files += save(store, tmp_path, "1")
    assert files[0].size > 400_000 > 4000 > files[1].size
    restored.restore(str(tmp_path), files)
    assert set(restored.tables["t"].counts.entries()) == set(store.tables["t"].counts.entries())


def test_counts_resume_exactly_from_any_increment_while_old_ones_are_forgotten(tmp_path):
    options = {"min_count": 3, "sketch_bytes": 8000, "max_rows": 40}
    store, files, copies = make_store(**options), [], []
    for step, ids in enumerate(np.random.default_rng(0).zipf(1.1, (150, 40))):
        for each in (store, *copies):
            train(each, ids)
        files += save(store, tmp_path, str(step))
        if step % 20 == 19:
            copies.append(make_store(**options))
            copies[-1].restore(str(tmp_path), files)
    counts = sorted(store.tables["t"].counts.entries())
    assert 800 < len(counts) < 1200
    for copy in copies:
        assert (contents(copy), sorted(copy.tables["t"].counts.entries())) == (contents(store), counts)


def test_resharding_an_untrained_table_says_nothing(caplog):
    for shard in shards_of(make_store(min_count=2), 2):
        shard.load(make_store(min_count=2).export("t"))
    assert not caplog.text


def test_each_shard_gets_its_part_of_the_cap():
    shard = shards_of(make_store(max_rows=30), 3)[0]
    train(shard, np.arange(100))
    assert len(held(shard)) == 10
    with pytest.raises(InputError, match="less than one for each shard"):
        shards_of(make_store(max_rows=2), 3)


@pytest.mark.parametrize(
    ("group", "weight", "dtype"),
    [("default", 0.1, "float16"), ("default", 1e6, "float32"), (EXACT, 0.1, "float32")],
)
def test_half_precision_is_used_only_where_it_does_no_harm(tmp_path, group, weight, dtype):
    store, follower = make_store(group=group), make_store()
    store.assign("t", np.array([1]), np.full((1, 3), weight, np.float32), 0)
    follower.restore(str(tmp_path), save(store, tmp_path, "0", precision="float16"))
    assert (follower.pull([batch_of([1])], False)[0].rows == np.array(weight, dtype)).all()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "bytes"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"x"), "checksum"),
    ],
)
def test_a_damaged_file_is_refused_before_any_row_changes(tmp_path, damage, message):
    store = make_store()
    (file,) = save(store, tmp_path, "0")
    damage(tmp_path / file.name)
    train(store, [1])
    with pytest.raises(CorruptFileError, match=message):
        store.restore(str(tmp_path), [file])
    assert held(store) == {1}


@pytest.mark.parametrize(
    "fault",
    [
        {"weights": np.zeros((2, 4), np.float32)},
        {"weights": np.zeros((1, 3), np.float32)},
        {"state": np.zeros((2, 1), np.float32)},
        {"history": np.zeros((2, 1), np.int64)},
        {"rules": (99,)},
        {"rules": (0, 0)},
    ],
)
def test_a_record_that_does_not_fit_changes_nothing(fault):
    store = make_store()
    train(store, [1, 2])
    before = contents(store)
    with pytest.raises(InputError, match=f"do not fit the given .*{next(iter(fault))}"):
        store.load([dataclasses.replace(next(store.export("t")), **fault)])
    assert contents(store) == before


def test_calls_that_would_leave_the_bounds_of_an_array_are_refused():
    store = make_store()
    push = push_for(store, [1, 2])
    batch, (update,) = push.batch, push.updates
    faults = [
        {"batch": dataclasses.replace(batch, offsets=np.array([0, 3]))},
        {"batch": dataclasses.replace(batch, tables=("u",))},
        {"batch": dataclasses.replace(batch, tables=("t", "t"), offsets=np.array([0, 1, 2]))},
        {"counts": push.counts[:1]},
        {"missed": push.missed[:1]},
        {"first_values": np.zeros((2, 2), np.float32)},
        {"updates": [dataclasses.replace(update, gradients=update.gradients[:1])]},
        {"updates": [dataclasses.replace(update, segment=1)]},
        {"updates": [dataclasses.replace(update, rule=99)]},
        {"updates": [dataclasses.replace(update, rule=7)]},  # stored rows may name it, but it has no kernel
    ]
    for fault in faults:
        with pytest.raises(InputError):
            store.push([dataclasses.replace(push, **fault)])
    with pytest.raises(InputError):
        store.assign("t", np.array([1, 2]), np.zeros((2, 2), np.float32), 0)
    assert held(store) == set()


def test_a_table_cannot_be_made_again_with_other_settings():
    store = make_store()
    train(store, [1])
    store.create({"t": TableConfig("t", 3)})
    with pytest.raises(InputError, match="other settings"):
        store.create({"t": TableConfig("t", 4)})
    assert held(store) == {1}


def test_configs_and_pushes_cross_the_wire_unchanged():
    store = make_store(expire_after="1d", padding_idx=2**64 - 1, max_rows=np.int64(5))
    remote = LocalStore(codec.from_arrow(codec.to_arrow(store.configs)))
    assert remote.configs == store.configs
    for ids in ([1, 2, 2], [], [2, -(2**63)]):
        push = push_for(store, ids, clock=3)
        remote.push([codec.from_arrow(codec.to_arrow(push))])
        store.push([push])
    assert contents(remote) == contents(store)
