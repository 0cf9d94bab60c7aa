"""Vectors, from every container and through every job."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.datasets import load_svmlight_file

import monolith_torch as mt
from monolith_torch.encoding import encode
from monolith_torch.features import BadValueError, Bag, Features, Lookup, Vector, side_table
from monolith_torch.streaming import dump
from tests.cli.commands import run, train
from tests.serving.client import PREDICT, serving
from tests.streaming.topics import send
from tests.training.runs import trainer_of

TEXT = Vector("text", size=2)
EXPECTED = [[0.5, -1], [0, 0], [2, 3]]


def numbers_of(data, *specs, ids=()):
    features = Features(ids, specs or [TEXT])
    return mt.Batch.from_arrow(features, features.encode(features.tabulate(data), labelled=False)).numbers


@pytest.mark.parametrize(
    "column",
    [
        [[0.5, -1], None, (2, 3)],
        [[0.5, -1], [], "[2, 3]"],
        [np.array([0.5, -1], np.float32), float("nan"), np.array([2, 3])],
        pd.Series([np.array([0.5, -1], np.float16), None, np.array([2, 3], np.float16)]),
        np.array(EXPECTED),
        ["[0.5, -1]", "", "[2.  3.\n]"],
        ["0.5|-1", "NA", "2;3e0"],
        ["0.5 -1", "[]", "{2,3}"],
        pa.array([[9, 9], [0.5, -1], None, [2, 3]], pa.list_(pa.float32(), 2))[1:],
    ],
)
def test_every_spelling_reads_alike(column):
    assert numbers_of({"text": column}).tolist() == EXPECTED


def test_one_vector_stands_for_every_row_and_none_is_zeros():
    assert numbers_of({"text": [[1, 2]], "x": [7, 8]}, "x", TEXT).tolist() == [[7, 1, 2], [8, 1, 2]]
    assert numbers_of({"text": None}).tolist() == [[0, 0]]
    assert numbers_of([]).shape == (0, 2)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([1, 2, 3], "has 3 numbers, and its size is 2"),
        (5, "has 1 numbers"),
        ("1,,2", "has 3 numbers"),
        ([1.5, float("nan")], "finite"),
        ([1, None], "finite"),
        ([1, float("inf")], "not inf"),
        ([1, 1e39], r"not 1e\+39"),
        ([1, "x"], "not 'x'"),
        ([[1], [2]], "not a single value"),
        ({"a": 1}, "not a single value"),
    ],
)
def test_a_bad_vector_names_its_row_and_spares_the_others(bad, message):
    records = [{"text": [0.5, -1]}, {"text": bad}, {"text": [2, 3]}]
    with pytest.raises(BadValueError, match=f"row 2, column 'text': .*{message}"):
        numbers_of(records)
    features = Features(numbers=[TEXT])
    good, reasons = features.encode_valid(features.tabulate(records))
    assert good["text"].to_pylist() == EXPECTED[::2] and list(reasons) == [1]


def test_a_side_table_gives_the_mean_over_the_known_keys(monkeypatch):
    monkeypatch.setattr(side_table, "_FLOATS_AT_ONCE", 4)
    items = pd.DataFrame({"item": ["b", "a", "c"], "text": [[2, 3], [0.5, -1], [8, 1]]})
    of_item, of_seen = (Lookup(f"{k}_text", key=k, table_key="item", value=TEXT) for k in ("item", "seen"))
    rows = {"item": ["a", "?", "b"], "seen": ["a|?|b|c", None, "c|c"]}
    found = numbers_of(rows, of_item.filled(items), ids=[Bag("seen"), of_seen.filled(items)])
    np.testing.assert_allclose(found, np.hstack([[[3.5, 1], [0, 0], [8, 1]], EXPECTED]), rtol=1e-6)


def log(rows=400):
    """Only the vector tells of the click."""
    random = np.random.default_rng(0)
    vectors = random.normal(size=(rows, 2)).round(2)
    vectors[3] = 0
    frame = pd.DataFrame(
        {"item": range(rows), "text": vectors.tolist(), "click": vectors[:, 0] > vectors[:, 1]}
    )
    frame.loc[3, "text"] = None
    return frame, vectors


def write(frame, path):
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        (frame.to_csv if path.suffix == ".csv" else frame.to_parquet)(path, index=False)
    return path


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("source", ["column", "side table"])
def test_a_command_trains_on_vectors_and_predicts(tmp_path, suffix, source):
    frame, _ = log()
    path, folder = write(frame, tmp_path / f"log.{suffix}"), tmp_path / "run"
    items = write(frame.drop(columns="click"), tmp_path / f"items.{suffix}")
    spec = "{kind: vector, name: text, size: 2}"
    if source == "side table":
        spec = f"{{kind: lookup, name: text, key: item, path: '{items}', value: {{kind: vector, size: 2}}}}"
    keys = [f"data.path={path}", "data.labels=click", f"data.numbers=[{spec}]", "model=lr"]
    assert train(folder, *keys)["test"]["auc"] > 0.95
    items.unlink()
    run("predict", f"run_dir={folder}", f"input={path}", f"output={tmp_path / 'scores.csv'}")
    scores = pd.read_csv(tmp_path / "scores.csv")["prediction"]
    np.testing.assert_allclose(scores, mt.load(folder).predict(frame), atol=1e-6)


def test_a_bad_vector_in_a_side_table_names_the_file_and_the_row(tmp_path):
    (tmp_path / "items.csv").write_text("item,text\n1,1 2\n2,1\n")
    spec = Lookup("text", key="item", path=tmp_path / "items.csv", value=TEXT)
    with pytest.raises(mt.InputError, match=r"items.csv.*row 2.*has 1 numbers"):
        mt.data.frame(log()[0], numbers=[spec], labels=["click"])


def test_the_server_takes_vectors(tmp_path):
    data = mt.data.frame(log()[0], ids=["item"], numbers=[TEXT], labels=["click"])
    trainer_of(mt.models.DeepFM(data.features)).fit(data.shuffled()).save(tmp_path)
    expected = mt.load(tmp_path).predict({"item": 1, "text": EXPECTED})
    with serving(tmp_path) as client:
        instances = [{"item": 1, "text": text} for text in ([0.5, -1], None, "2 3")]
        assert client.post(PREDICT, json={"instances": instances}).json()["predictions"] == pytest.approx(
            expected
        )
        shared = client.post(PREDICT, json={"inputs": {"item": [1, 1, 1], "text": [[2, 3]]}})
        assert shared.json()["outputs"] == pytest.approx([expected[2]] * 3)
        refused = client.post(PREDICT, json={"inputs": {"item": 1, "text": [[2, 3], [2]]}})
        assert refused.status_code == 400 and "inputs.text[1]: the vector has 1" in refused.json()["error"]


def test_encode_keeps_vectors(tmp_path):
    frame, vectors = log()
    data = mt.data.frame({"text": vectors, "click": frame["click"]}, numbers=[TEXT], labels=["click"])
    encode(data, tmp_path / "parquet")
    [batch] = mt.data.files(tmp_path / "parquet").batches()
    np.testing.assert_allclose(batch.numbers, vectors, atol=1e-6)
    encode(data, tmp_path / "svm", format="libsvm")
    np.testing.assert_allclose(load_svmlight_file(tmp_path / "svm/part-00000.libsvm")[0].toarray(), vectors)


def test_a_topic_and_its_dump_hold_vectors(new_topic, tmp_path):
    (frame, vectors), url = log(), new_topic()
    records = json.loads(frame.assign(timestamp=1.7e9 + frame["item"]).to_json(orient="records"))
    send(url, records)
    dump(input=url, output=tmp_path, drain=True)
    data = mt.data.files(tmp_path, numbers=[TEXT], labels=["click"])
    np.testing.assert_allclose(next(data.batches()).numbers, vectors, atol=1e-6)

    send(url, [records[0] | {"text": [1]}])
    trainer = trainer_of(mt.models.LogisticRegression(data.features)).fit_online(url, drain=True)
    assert trainer.metrics["examples"] == 400 and trainer.evaluate(data)["auc"] > 0.95
