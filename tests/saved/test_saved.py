"""What each release stored still opens, whole."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import monolith_torch as mt
from monolith_torch.data.kafka_dump import pin_dump
from monolith_torch.encoding import FeatureIndex
from monolith_torch.streaming import dump
from scripts.services.kafka import create_topics
from scripts.services.noida import Noida
from tests.saved.make import FEATURES, top_of, trained_further
from tests.streaming.topics import send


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
def test_the_run_resumes(folder, tmp_path):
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
