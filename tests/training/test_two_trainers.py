import pytest

import monolith_torch as mt
from monolith_torch.checkpoint import writer
from tests.serving.runs import assert_mirrors, clicks, following, new_model, new_trainer

LOST = "another trainer has written"


def assert_only(run_dir, trainer):
    assert_mirrors(mt.load(run_dir), trainer)
    assert_mirrors(following(run_dir), trainer)


def test_of_two_that_take_turns_the_one_that_is_behind_stops(tmp_path):
    first = new_trainer(tmp_path).fit(clicks(0))
    second, third = (new_trainer(tmp_path, resume=True) for _ in range(2))
    second.fit(clicks(1))
    metrics = (tmp_path / "metrics.json").read_text()
    for call in (lambda: first.fit(clicks(2)), first.save, first.sync, lambda: third.fit(clicks(2))):
        with pytest.raises(mt.InputError, match=LOST):
            call()
    first.evaluate(clicks(3))
    assert (tmp_path / "metrics.json").read_text() == metrics
    assert_only(tmp_path, second.fit(clicks(4)))


def test_a_second_save_does_not_join_anothers_run(tmp_path):
    first = new_trainer(None, sync_every=None).fit(clicks(0))
    first.save(tmp_path)
    second = new_trainer(tmp_path, resume=True).fit(clicks(1))
    with pytest.raises(mt.InputError, match=LOST):
        first.save(tmp_path)
    assert_only(tmp_path, second)


def test_of_two_that_begin_in_an_empty_folder_one_stops(remote):
    first, second = new_trainer(remote), new_trainer(remote)
    first.fit(clicks(0))
    with pytest.raises(mt.InputError, match=LOST):
        second.fit(clicks(1))
    assert_only(remote, first)


def test_a_trainer_that_is_overtaken_within_a_pass_stops_there(remote):
    new_trainer(remote).fit(clicks(0))
    model, others = new_model(), []

    def overtake(*_):
        if not others:
            others.append(new_trainer(remote, resume=True, sync_every=None).fit(clicks(2)))
        elif first._checkpoints._writer.is_saving:
            first._checkpoints._writer.snapshotter._writer.wait()

    model.register_forward_hook(overtake)
    first = new_trainer(remote, model, resume=True, sync_every=None, snapshot_every=3)
    with pytest.raises(mt.InputError, match=LOST):
        first.fit(clicks(1, rows=640))
    assert first.metrics["examples"] < 640
    assert_only(remote, others[0])


def test_a_commit_that_lands_after_a_takeover_harms_nothing(bucket, monkeypatch):
    first, others = new_trainer(bucket, sync_every=None, snapshots_kept=1).fit(clicks(0)), []

    def late(*arguments):
        monkeypatch.undo()
        others.append(new_trainer(bucket, resume=True, sync_every=None).fit(clicks(2)))
        return writer.write_manifest(*arguments)

    monkeypatch.setattr(writer, "write_manifest", late)
    with pytest.raises(mt.InputError, match=LOST):
        first.fit(clicks(1))
    assert_only(bucket, others[0])
