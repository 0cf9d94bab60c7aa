"""What each release stored still opens, whole."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import monolith_torch as mt
from monolith_torch.data.kafka_dump import pin_dump
from monolith_torch.encoding import FeatureIndex
from monolith_torch.features.batch import Batch
from monolith_torch.live.noida import Noida
from monolith_torch.live.topics import create_topics
from monolith_torch.streaming import dump
from monolith_torch.training.loop import Loop
from monolith_torch.training.progress.past_keeper import PastKeeper
from tests.saved.make import FEATURES, top_of, trained_further
from tests.streaming.topics import send
from tests.training.runs import weights_of


def for_each(part):
    folders = sorted(path.parent for path in Path(__file__).parent.glob(f"format_*/{part}"))
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


def expected(folder, name):
    return pytest.approx(json.loads((folder / "expected.json").read_text())[name], abs=1e-4)


@for_each("run")
def test_the_snapshots_predict(folder):
    predictions = mt.load(folder / "run").predict(pd.read_csv(folder / "rows.csv"))
    assert predictions == expected(folder, "predictions")


@for_each("run")
def test_the_deltas_predict(folder, tmp_path):
    shutil.copytree(folder / "run/sync", tmp_path / "sync")
    with mt.load(tmp_path, follow=True) as follower:
        assert follower.predict(pd.read_csv(folder / "rows.csv")) == expected(folder, "predictions")


@for_each("run")
def test_the_run_resumes(folder, tmp_path, monkeypatch):
    """With statistics that move as they did when the figures were taken: after each step, by all its rows."""

    def step(loop, batch, agreed, is_stream):
        taken = plain_step(loop, batch, agreed, is_stream)
        now = np.full(len(batch), loop.state.clock.now)
        loop.state.past.step(replace(batch, timestamps=now), loop.state.features, loop.state.progress)
        return taken

    plain_step = Loop._step
    monkeypatch.setattr(Loop, "_step", step)
    monkeypatch.setattr(PastKeeper, "take_in", lambda *_: None)
    monkeypatch.setattr(PastKeeper, "_doubtful_until", lambda *_: -np.inf)
    monkeypatch.setattr(
        PastKeeper, "reading", lambda _, data, own, __: (data, partial(Batch.from_arrow, own))
    )
    rows = pd.read_csv(folder / "rows.csv")
    run = trained_further(shutil.copytree(folder / "run", tmp_path / "run"), rows)
    assert mt.load(run).predict(rows) == expected(folder, "after_more")


@for_each("run")
def test_the_run_resumes_on_its_rows_and_more_without_a_repeat(folder, tmp_path):
    rows, run = pd.read_csv(folder / "rows.csv"), shutil.copytree(folder / "run", tmp_path / "run")
    rows.assign(timestamp=rows.timestamp + 1e7)[:70].to_csv(tmp_path / "more.csv")
    saved = mt.load(run).model
    data = mt.data.files([folder / "rows.csv", tmp_path / "more.csv"], features=FEATURES)
    assert mt.Trainer(saved, run_dir=run, resume=True, progress=False).fit(data).metrics["examples"] == 370


@for_each("run")
def test_stored_totals_go_on_counting(folder, tmp_path):
    rows, run = pd.read_csv(folder / "rows.csv"), shutil.copytree(folder / "run", tmp_path / "run")
    trainer = mt.Trainer(mt.load(run).model, run_dir=run, resume=True, progress=False)
    trainer.fit(mt.data.frame(rows.assign(timestamp=rows.timestamp + 1e7)[:70], features=FEATURES), 2)
    assert weights_of(trainer.model)["rate.prior rows"].tolist() == [
        [370, rows.click.sum() + rows.click[:70].sum()]
    ]


@for_each("histories")
def test_histories_predict_from_snapshots_and_deltas_and_resume(folder, tmp_path):
    stored, rows = json.loads((folder / "histories.json").read_text()), pd.read_csv(folder / "rows.csv")
    run = shutil.copytree(folder / "histories", tmp_path / "run")
    with mt.load(run, follow=True) as follower:
        for each in (follower, mt.load(run)):
            assert each.predict(rows) == pytest.approx(stored["now"], abs=1e-4)
    assert mt.load(trained_further(run, rows)).predict(rows) == pytest.approx(stored["after_more"], abs=1e-4)


@for_each("held")
def test_a_held_run_is_served_at_its_version_and_goes_back_to_it(folder, tmp_path):
    stored, rows = json.loads((folder / "held.json").read_text()), pd.read_csv(folder / "rows.csv")
    run = shutil.copytree(folder / "held", tmp_path / "run")
    with mt.load(run, follow=True) as follower:
        assert follower.version.hold
        for each in (follower, mt.load(run)):
            assert each.predict(rows) == pytest.approx(stored["predictions"], abs=1e-4)
    trainer = mt.Trainer(mt.load(run).model, run_dir=run, resume=True)
    early = mt.data.files(folder / "early.jsonl", features=trainer.features)
    assert trainer.evaluate(early) == pytest.approx(stored["test"], abs=1e-4)


@for_each("retrieval")
def test_a_catalogue_recommends_from_snapshots_and_deltas_and_resumes(folder, tmp_path):
    stored = json.loads((folder / "retrieval.json").read_text())
    run = shutil.copytree(folder / "retrieval", tmp_path / "run")
    with mt.load(run, follow=True) as follower:
        assert top_of(follower) == top_of(mt.load(run)) == pytest.approx(stored["top"], abs=1e-4)
    trained_further(run, pd.read_csv(folder / "rows.csv"))
    assert top_of(mt.load(run)) == pytest.approx(stored["after_more"], abs=1e-4)


@for_each("encoded")
def test_the_encoded_rows_and_their_index_agree(folder):
    names = pd.read_csv(folder / "rows.csv").name.tolist()
    positions = FeatureIndex.open(folder / "encoded").positions("name", names)
    assert mt.data.files(folder / "encoded").to_frame().name.explode().tolist() == positions.tolist()


@for_each("dump")
def test_the_dump_holds_its_records_and_a_job_goes_on_from_it(folder, tmp_path):
    rows, copy = pd.read_csv(folder / "rows.csv"), shutil.copytree(folder / "dump", tmp_path / "dump")
    longer = pd.concat([rows, rows.tail(7)], ignore_index=True)
    with Noida(tmp_path / "kafka") as broker:
        [url] = create_topics(broker.address, "saved")
        send(url, longer.to_dict("records"))
        assert dump(input=url, output=copy, partition_by="year", drain=True).records == 7
    dumped = pd.concat(map(pd.read_parquet, pin_dump(copy).files))
    assert dumped.to_dict("records") == longer.to_dict("records")


def test_a_stored_run_keeps_the_rules_that_its_ids_were_made_by():
    features = mt.load(Path(__file__).parent / "format_1" / "run").features
    assert features.id_rules == 1
    assert features.replacing(lambda spec: spec).id_rules == 1


@for_each("narrow")
def test_narrow_rows_predict_from_snapshots_and_deltas_and_resume(folder, tmp_path):
    rows, stored = pd.read_csv(folder / "rows.csv"), json.loads((folder / "narrow.json").read_text())
    assert mt.load(folder / "narrow").predict(rows) == pytest.approx(stored["now"], abs=1e-5)
    with mt.load(folder / "narrow", follow=True) as follower:
        assert follower.predict(rows) == pytest.approx(stored["deltas"], abs=1e-5)
    run = trained_further(shutil.copytree(folder / "narrow", tmp_path / "run"), rows)
    # On another processor, a last digit may tip a rounding the other way.
    assert mt.load(run).predict(rows) == pytest.approx(stored["after_more"], abs=5e-3)


@for_each("run")
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_the_run_converts_to_another_precision(folder, tmp_path, precision):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    old = mt.load(run).model
    arguments = old.arguments | {"table": old.arguments["table"] | {"precision": precision}}
    mt.Trainer(mt.models.DeepFM(old.features, **arguments), run_dir=run, resume=True).save()
    new = mt.load(run).model
    for name in old.tables:
        key = f"tables.rows.{name}.weights"
        assert new.state_dict()[key].equal(old.state_dict()[key].to(getattr(torch, precision)))
        assert new.tables[name].config.precision == precision
    rows = pd.read_csv(folder / "rows.csv")
    assert np.isfinite(mt.load(trained_further(run, rows)).predict(rows)).all()
