"""A staged file is of one moment, whatever happens to the table while it is written."""

import errno
import gc
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monolith_torch.kernels import updates
from monolith_torch.table import table
from monolith_torch.table.archive import StagedFile
from monolith_torch.table.change import Change
from monolith_torch.table.local_store import LocalStore
from monolith_torch.table.saving import staging
from tests.table.stores import EDITS, contents, edit, held, make_store, train

ACTIONS = [*EDITS, "load", "rules", "advance", "snapshots", "deltas"]
HISTORIES = st.lists(
    st.tuples(st.sampled_from(ACTIONS), st.lists(st.integers(0, 60), max_size=15)), max_size=40
)


@pytest.fixture(autouse=True, scope="module")
def as_if_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(staging, "_AT_ONCE_BYTES", 0)
        patch.setattr(staging, "_MOST_WAITING_BYTES", 500)
        patch.setattr(table, "_CHUNK_BYTES", 250)
        patch.setattr(table, "_IDS_AT_ONCE", 7)
        yield


@settings(max_examples=60)
@given(history=HISTORIES)
def test_files_hold_the_table_as_it_was_when_they_were_staged(tmp_path_factory, history):
    folder, store = str(tmp_path_factory.mktemp("staged")), make_store(max_rows=45, expire_after=12)
    parts = {"snapshots": ("weights", "state", "history"), "deltas": ("weights",)}
    readers, expected = {name: make_store(expire_after=12) for name in parts}, {}
    train(store, np.arange(40))
    first = list(store.export("t"))
    for step, (action, ids) in enumerate(
        [*((name, []) for name in parts), *history, *((name, []) for name in 2 * [*parts])]
    ):
        if action in EDITS:
            edit(store, action, ids, step)
        elif action == "load":
            store.load(first)
        elif action == "rules":
            store.tables["t"].set_rules([updates.ADAM])
            store.tables["t"].journal.note_everything()
        elif action == "advance":
            for capture in store.tables["t"].captures:
                capture.advance()
        else:
            if action in expected:
                readers[action].restore(folder, store.upload(action, folder))
                assert contents(readers[action], parts=parts[action]) == expected[action]
            expected[action] = contents(store, parts=parts[action])
            store.stage(action, f"{step}", False, None if action == "snapshots" else "float32")
    for name in parts:
        store.upload(name, folder)


def test_steps_go_on_during_the_upload(tmp_path):
    store, restored, files = make_store(max_rows=3000), make_store(), []
    train(store, np.arange(3000))
    staged, random, steps = contents(store), np.random.default_rng(0), 0
    store.stage("snapshots", "0", True, None)
    uploader = threading.Thread(target=lambda: files.extend(store.upload("snapshots", str(tmp_path))))
    uploader.start()
    while uploader.is_alive() or not steps:
        train(store, random.integers(4000, size=30))
        steps += 1
    uploader.join()
    restored.restore(str(tmp_path), files)
    assert contents(restored) == staged != contents(store)
    assert sum(len(each.ids) for each in files[0].read(str(tmp_path)) if isinstance(each, Change)) == 3000


def test_copies_do_not_pile_up_in_memory(tmp_path, monkeypatch):
    store, written, write = make_store(), [], StagedFile.write
    monkeypatch.setattr(StagedFile, "write", lambda file, item: [written.append(item), write(file, item)])
    train(store, np.arange(1000))
    store.stage("snapshots", "0", True, None)
    assert not written
    train(store, np.arange(500))
    assert 480 < sum(len(each.ids) for each in written) <= 500
    store.upload("snapshots", str(tmp_path))


def test_a_full_disk_fails_the_upload_and_not_the_step(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    store, expected = make_store(), make_store()
    for each in (store, expected):
        train(each, np.arange(100))
    store.stage("snapshots", "0", True, None)
    monkeypatch.setattr(StagedFile, "write", refuse)
    for each in (store, expected):
        train(each, np.arange(100))
    assert contents(store) == contents(expected)
    with pytest.raises(OSError, match="No space"):
        store.upload("snapshots", str(tmp_path))
    assert not list(tmp_path.iterdir())


def test_an_interrupted_copy_gives_no_file_with_rows_missing(tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    store, follower = make_store(), make_store()
    train(store, np.arange(100))
    store.stage("deltas", "1", True, "float32")
    follower.restore(str(tmp_path), store.upload("deltas", str(tmp_path)))
    store.stage("snapshots", "0", True, None)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(table.Table, "copy_out", interrupt)
        train(store, [50, 1000])
    with pytest.raises(InterruptedError):
        store.upload("snapshots", str(tmp_path))
    store.stage("deltas", "2", False, "float32")
    follower.restore(str(tmp_path), store.upload("deltas", str(tmp_path)))
    assert 1000 in held(follower) == held(store)


@pytest.mark.parametrize("ending", ["upload", "forget"])
def test_what_was_staged_is_freed_without_the_garbage_collector(tmp_path, ending):
    store = make_store(min_count=2)
    train(store, np.arange(100).repeat(2))
    store.stage("snapshots", "0", True, None)
    pending = weakref.ref(store.tables["t"].captures[0].pending)
    gc.disable()
    try:
        store.upload("snapshots", str(tmp_path)) if ending == "upload" else store.forget("snapshots")
        train(store, [1])
        assert pending() is None
    finally:
        gc.enable()


def test_a_table_that_moves_to_another_store_is_copied_first(tmp_path):
    store, other, restored = make_store(), LocalStore(), make_store()
    train(store, np.arange(100))
    staged = contents(store)
    store.stage("snapshots", "0", True, None)
    other.tables["t"] = store.hand_over("t")
    assert all(capture.is_done for capture in other.tables["t"].captures)
    train(other, np.arange(100))
    restored.restore(str(tmp_path), store.upload("snapshots", str(tmp_path)))
    assert contents(restored) == staged


def test_more_consumers_than_a_mark_has_bits_each_stay_right(tmp_path):
    store, readers = make_store(), {str(number): make_store() for number in range(10)}
    for step, name in enumerate([*readers, *list(readers)[::-1], *readers]):
        train(store, [step, step // 2])
        store.stage(name, str(step), False, None)
        readers[name].restore(str(tmp_path), store.upload(name, str(tmp_path)))
        assert contents(readers[name]) == contents(store)
