"""A replica holds rows as they were sent, and the old ones wait on disk during a reload."""

import errno

import numpy as np
import pytest
import torch

import monolith_torch as mt
from monolith_torch.checkpoint.versions.rows import ReplicaStore
from monolith_torch.errors import CorruptFileError
from monolith_torch.serving.replica import disk_spill
from monolith_torch.table.memory import region
from monolith_torch.table.memory.precision import FLOAT32, PRECISIONS
from tests.serving.runs import (
    PROBE,
    assert_mirrors,
    clicks,
    following,
    new_model,
    new_trainer,
    predictions_of,
    rows_of,
    store_in,
)


@pytest.mark.parametrize(
    ("trained", "sent", "held", "row_bytes"),
    [
        ("float32", "int8", "int8", 8 + 20),
        ("float32", "bfloat16", "bfloat16", 8 + 32),
        ("float16", "float32", "float16", 8 + 32),
        ("bfloat16", "int8", "int8", 8 + 20),
    ],
)
def test_rows_are_held_as_they_were_sent(tmp_path, trained, sent, held, row_bytes):
    trainer = new_trainer(tmp_path, new_model(dim=15, precision=trained), sync_precision=sent).fit(clicks(0))
    predictor = following(tmp_path)
    trainer.fit(clicks(1))
    predictor.refresh()
    served = rows_of(store_in(predictor))
    for name, rows in rows_of(store_in(trainer)).items():
        rounded = FLOAT32.convert(PRECISIONS[held].convert(np.array(list(rows.values()), np.float32)))
        assert served[name] == dict(zip(rows, rounded.tolist(), strict=True))
        assert store_in(predictor).tables[name].rows.shape[1] == row_bytes
    assert predictor.predict(PROBE) == pytest.approx(predictions_of(trainer), abs=1e-3)


def test_a_value_past_float16_widens_its_table_and_changes_no_other(tmp_path):
    trainer = new_trainer(tmp_path, sync_precision="float16").fit(clicks(0))
    predictor = following(tmp_path)
    before = rows_of(store_in(predictor))["user"]
    for id_, value in [(777, 1e6), (778, 0.5)]:
        trainer.model.tables["user"].assign([id_], np.full((1, 5), value))
        trainer.sync()
    predictor.refresh()
    assert rows_of(store_in(predictor))["user"] == before | {777: [1e6] * 5, 778: [0.5] * 5}


@pytest.fixture
def reloading(tmp_path, monkeypatch):
    """A predictor that is due to reload, and the trainer whose rows it is to get."""
    monkeypatch.setattr(disk_spill, "LEAST_BYTES", 0)
    new_trainer(tmp_path).fit(clicks(0))
    predictor = following(tmp_path)
    return predictor, new_trainer(tmp_path, resume="model").fit(clicks(1))


def on_disk(store):
    return {each.is_on_disk for table in store.tables.values() for each in table.index.regions}


def test_the_old_version_answers_from_disk_throughout_a_reload(reloading, monkeypatch):
    (predictor, trainer), seen, unmap = reloading, [], ReplicaStore.unmap_pages
    before = predictor.predict(PROBE).tolist()

    def look(store):
        unmap(store)
        seen.append((on_disk(store), predictor.predict(PROBE).tolist()))

    monkeypatch.setattr(ReplicaStore, "unmap_pages", look)
    predictor.refresh()
    assert len(seen) > 1 and seen == [({True}, before)] * len(seen)
    assert on_disk(store_in(predictor)) == {False}
    assert_mirrors(predictor, trainer)


def test_the_old_rows_return_to_memory_if_the_reload_fails(reloading, monkeypatch):
    def fail(store):
        assert on_disk(store) == {True}
        raise CorruptFileError("a file is missing")

    predictor, _ = reloading
    before = rows_of(store_in(predictor))
    monkeypatch.setattr(ReplicaStore, "unmap_pages", fail)
    with pytest.raises(CorruptFileError):
        predictor.refresh()
    assert on_disk(store_in(predictor)) == {False} and rows_of(store_in(predictor)) == before


def test_without_room_on_disk_it_reloads_in_memory(reloading, monkeypatch, caplog):
    def refuse():
        raise OSError(errno.ENOSPC, "No space left on device")

    predictor, trainer = reloading
    monkeypatch.setattr(region, "temporary_file", refuse)
    predictor.refresh()
    assert_mirrors(predictor, trainer)
    assert "two copies" in caplog.text


def test_a_loaded_model_keeps_its_precision_and_once_it_trains_again_its_cap(tmp_path):
    trainer = new_trainer(tmp_path, new_model(precision="float16", max_rows=30)).fit(clicks(0))
    model = mt.load(tmp_path).model
    model.tables["user"].assign([777], np.full((1, 5), 0.1))
    assert model.state_dict()["tables.rows.user.weights"].dtype == torch.float16
    again = mt.Trainer(model, progress=False)
    again.evaluate(clicks(1))
    model.load_state_dict(trainer.model.state_dict())
    assert len(again.fit(clicks(1)).model.tables["item"]) == 30


def test_resuming_a_finished_run_in_another_precision_converts_it(tmp_path):
    newest = []
    for precision in ("float32", "bfloat16", "bfloat16"):
        new_trainer(tmp_path, new_model(precision=precision), resume=True, sync_every=None).fit(clicks(0))
        assert mt.load(tmp_path).model.state_dict()["tables.rows.user.weights"].dtype == getattr(
            torch, precision
        )
        newest.append(mt.versions(tmp_path).version.max())
    assert newest[0] < newest[1] == newest[2]
