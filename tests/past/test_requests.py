"""A request needs only the key, and may bring a history of its own instead."""

import time

import numpy as np
import pandas as pd
import pytest

import monolith_torch as mt
from monolith_torch.serving.replica.follower import Follower
from monolith_torch.serving.shards import recent
from monolith_torch.table.change import Shard
from tests.past.reference import START, Witness, assert_all_see, features_of, random_log, witnessed
from tests.serving.client import PREDICT, serving
from tests.serving.test_shards import shards
from tests.streaming.jobs import call

FEATURES, LOG = features_of(), random_log(0)
ASKED = {"row": 999, "user": 1, "item": 2, "tags": "1|2", "price": 1.0, "at": START + 100}
OWN = {"item": [3, None, 1], "click": [1, 0, None], "price": [1, 2.5, 0], "tags": ["4|5|3", None, "2"]}
OWN["at"] = [START + 90, None, "2023-11-14T22:14:59Z"]
SEEN = {
    "item": [[3], [], [1]],
    "click": [[1], [0], []],
    "price": [[1], [2.5], [0]],
    "tags": [[4, 5], [], [2]],
}
SEEN["since"] = [[3], [], [1]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    trainer = mt.Trainer(
        mt.models.DIN(FEATURES, 4), run_dir=(folder := tmp_path_factory.mktemp("run")), progress=False
    )
    trainer.fit(mt.data.frame(LOG, features=FEATURES))
    return folder


@pytest.fixture(scope="module")
def witness(tmp_path_factory):
    witnessed(FEATURES, run_dir=(folder := tmp_path_factory.mktemp("witness"))).fit(
        mt.data.frame(LOG, features=FEATURES)
    )
    return mt.load(folder, model=Witness)


def recent_of(witness, data):
    witness.model.seen.clear()
    witness.predict(data)
    return [{k[7:]: v for k, v in seen.items() if k.startswith("recent.")} for _, seen in witness.model.seen]


def test_a_request_with_no_time_is_asked_now(witness):
    [timeless] = recent_of(witness, {name: value for name, value in ASKED.items() if name != "at"})
    now, null, earlier = recent_of(witness, [ASKED | {"at": at} for at in (time.time(), None, START + 100)])
    assert timeless == now == null == earlier | {"since": [[25]] * 5} != earlier  # a year at most


@pytest.mark.parametrize("shape", ["nested", "dotted", "frame", "text"])
def test_a_history_that_is_brought_stands_in_for_the_stored_one(witness, shape):
    own = {f"recent.{name}": values for name, values in OWN.items()}
    if shape == "text":
        own |= {"recent.item": "3||1", "recent.click": "[1, 0, None]", "recent.price": "1|2.5|0"}
    rows = [ASKED | ({"recent": OWN} if shape == "nested" else own), ASKED, ASKED | {"recent.item": []}]
    rows[1] = ASKED | {"recent.item": ""} if shape == "text" else ASKED
    rows[2] = ASKED | {"recent": {"item": []}} if shape == "nested" else rows[2]
    brought, stored, empty = recent_of(witness, pd.DataFrame(rows) if shape == "frame" else rows)
    assert brought == SEEN and [stored] == recent_of(witness, [ASKED]) and len(stored["item"]) == 5
    assert not any(empty.values())


def test_a_long_history_is_cut_and_a_bad_one_is_named(witness):
    assert recent_of(witness, [ASKED | {"recent.item": list(range(9))}])[0]["item"] == [
        [4],
        [5],
        [6],
        [7],
        [8],
    ]
    with pytest.raises(mt.InputError, match=r"row 2, column 'recent\.click': .* too few"):
        witness.predict([ASKED, ASKED | {"recent.item": [1, 2], "recent.click": [1]}])
    with pytest.raises(mt.InputError, match=r"row 2, column 'recent\.click': .*7"):
        witness.predict([ASKED | {"recent.click": [1, 0]}, ASKED | {"recent.click": [1, 7]}])


@pytest.mark.parametrize("own", [[4, 9], [], "4|9", {"items": [4]}, {"at": [START + 1, START]}])
def test_a_history_in_another_form_is_refused(witness, own):
    for request in (
        [ASKED | {"recent": own}],
        ASKED | {"recent": own},
        pd.DataFrame([ASKED | {"recent": own}]),
    ):
        with pytest.raises(mt.InputError, match=r"not part of a history|oldest first"):
            witness.predict(request)


def test_after_rows_whose_times_are_their_numbers_a_request_is_the_next_row(tmp_path):
    witnessed(FEATURES).fit(mt.data.frame(LOG.assign(at=LOG.row), features=FEATURES)).save(tmp_path)
    timeless, timed, late = recent_of(
        mt.load(tmp_path, model=Witness), [ASKED | {"at": at} for at in (None, 200, 900)]
    )
    assert timeless == timed != late


def test_a_ranker_gets_the_querys_time_and_history(run, tmp_path):
    data = mt.data.frame(LOG, ids=["user", "item"], timestamp="at")
    mt.Trainer(mt.models.SASRec(data.features, 4), progress=False).fit(data).save(tmp_path)
    query = ASKED | {"recent": OWN}
    top = mt.load(tmp_path, ranker=run).recommend([query], k=2)
    wanted = mt.load(run).predict([query | {"item": item} for item in top["item"]])
    assert top.score.tolist() == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize(("column", "own"), [("recent.item", [9, 8]), ("recent", {"item": [9, 8]})])
def test_training_reads_the_history_that_a_logged_request_brought(column, own):
    log = LOG.assign(**{column: [own if row == 50 else None for row in LOG.row]})
    seen = dict(witnessed(FEATURES).fit(mt.data.frame(log, features=FEATURES)).model.seen)
    assert seen.pop(50)["recent.item"] == [[9], [8]]
    assert_all_see(FEATURES, list(seen.items()), LOG)


@pytest.mark.parametrize("count", [0, 2])
def test_servers_and_their_shards_answer_as_the_loaded_model(run, count):
    rows = [ASKED, ASKED | {"user": 2}, ASKED | {"recent": OWN}, ASKED | {"user": 99}]
    wanted = mt.load(run).predict(rows)
    assert len(set(wanted)) == 4
    with shards(run, count) as addresses, serving(None if count else run, shards=addresses) as client:
        assert client.post(PREDICT, json={"instances": rows}).json()["predictions"] == pytest.approx(
            wanted, abs=1e-6
        )
        shared = {"inputs": ASKED | {"item": [2, 2], "recent": OWN}}
        assert client.post(PREDICT, json=shared).json()["outputs"] == pytest.approx([wanted[2]] * 2, abs=1e-6)
        refusal = client.post(PREDICT, json={"instances": [ASKED | {"recent.click": ["maybe"]}]})
        assert refusal.status_code == 400 and "instances[0].recent.click" in refusal.json()["error"]


def test_the_metadata_lists_a_history_and_the_time_as_optional_inputs(run):
    with serving(run) as client:
        described = client.get("/v1/models/monolith/metadata").json()
    required = described["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"]
    assert set(required) == set(ASKED) - {"at"}
    assert {
        name: (tensor["dtype"], len(tensor["tensor_shape"]["dim"]))
        for name, tensor in described["optional_inputs"].items()
        if name == "at" or name.startswith("recent.")
    } == {
        "at": ("DT_DOUBLE", 1),
        **dict.fromkeys(["recent.item", "recent.tags"], ("DT_STRING", 2)),
        **dict.fromkeys(["recent.click", "recent.price", "recent.at"], ("DT_DOUBLE", 2)),
    }


def test_a_shard_has_the_histories_of_each_recent_version(tmp_path, monkeypatch):
    monkeypatch.setattr(recent, "_KEPT_SECONDS", 3600)
    trainer, versions, users = (
        witnessed(FEATURES, run_dir=tmp_path, sync_every="1h"),
        recent.RecentVersions(),
        np.arange(9),
    )
    follower, wanted = Follower(tmp_path, versions, Shard()), {}
    for part in mt.data.frame(LOG[:40], features=FEATURES).in_time_order().slices(5):
        trainer.fit(part)
        follower.refresh()
        wanted[versions.keys(None)[-1]] = trainer._state.store.blobs("recent.events", users)
    assert len(wanted) == 5
    for key, blobs in wanted.items():
        found = versions.blobs(key, "recent.events", users)
        assert (found.data.tolist(), found.offsets.tolist()) == (blobs.data.tolist(), blobs.offsets.tolist())


def test_the_commands_move_histories_on_as_the_trainer_does(tmp_path):
    log = LOG.dropna().sort_values("at").drop(columns=["tags", "negative_rate"])
    log[:120].to_csv(tmp_path / "old.csv", index=False)
    log[120:].to_csv(tmp_path / "new.csv", index=False)
    history = "{kind:history,name:recent,key:user,of:[item,click],length:5}"
    data = {
        "data.ids": f"[user,item,{history}]",
        "data.labels": "[click]",
        "data.timestamp": "at",
        "data.delay": "2s",
    }
    run = {"run_dir": tmp_path / "run"}
    call("train", run | data | {"model": "din", "data.path": tmp_path / "old.csv", "schedule.holdout": 0})
    loaded = mt.load(tmp_path / "run")
    assert loaded.features.delay == 2
    call("evaluate", run | {"input": tmp_path / "new.csv", "output": tmp_path / "figures.json"})
    figures = next(iter(pd.read_json(tmp_path / "figures.json", typ="series")["runs"].values()))
    assert figures == pytest.approx(
        loaded.evaluate(mt.data.files(tmp_path / "new.csv", features=loaded.features))
    )
    asked = log[120:].drop(columns="click")
    asked["recent.item"] = np.where(asked.row % 2, "1|2", None)
    asked.to_csv(tmp_path / "asked.csv", index=False)
    call("predict", run | {"input": tmp_path / "asked.csv", "output": tmp_path / "scores.csv"})
    assert pd.read_csv(tmp_path / "scores.csv").iloc[:, -1].tolist() == pytest.approx(
        loaded.predict(asked), abs=1e-6
    )
    log[120:].drop(columns="at").to_csv(tmp_path / "timeless.csv", index=False)
    call("evaluate", run | {"input": tmp_path / "timeless.csv"})
