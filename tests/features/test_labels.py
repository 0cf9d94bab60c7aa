"""From columns to targets, weights and groups."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest

import monolith_torch as mt
from monolith_torch.features import Features, Label, Statistic
from monolith_torch.features.pipeline import NO_GROUP

NAN = np.nan


def targets(label, values):
    features = Features(["id"], labels=[label])
    return features.encode(features.tabulate({"id": 1, "y": values}))[features.labels[0]].to_pylist()


@pytest.mark.parametrize(
    ("settings", "values", "expected"),
    [
        ({}, [1, "false", None, "NA"], [1, 0, NAN, NAN]),
        ({"at_least": 4}, ["3.5", 4, 5, ""], [0, 1, 1, NAN]),
        ({"at_least": 4.1}, np.float32([4, 4.1]), [0, 1]),
        ({"one_of": ["buy", "cart"]}, ["buy", "none", " cart", None, ""], [1, 0, 1, NAN, NAN]),
        ({"one_of": [2, 3]}, ["2.0", "7", "NA"], [1, 0, NAN]),
        ({"kind": "regression"}, [-2.5, "1e6", None], [-2.5, 1e6, NAN]),
        ({"kind": "multiclass", "classes": ["NA", "EU"]}, ["EU", "NA", None], [1, 0, NAN]),
        ({"kind": "multiclass", "classes": ["1.1", "1.10"]}, ["1.10", "1.1"], [1, 0]),
        ({"kind": "multiclass", "classes": [2**60, 2**60 + 1]}, [2**60 + 1, 2**60], [1, 0]),
    ],
)
def test_targets(settings, values, expected):
    assert targets(Label("y", **settings), values) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("label", "value", "message"),
    [
        ("y", None, "a label is 0, 1, true or false, not an empty value"),
        (Label("y"), 2, "a label is 0, 1, true or false, not 2"),
        (Label("y"), "maybe", "not 'maybe'"),
        (Label("z", column="y", at_least=1), "many", "'many' is not a number"),
        (Label("y", kind="regression"), np.inf, "is not a finite"),
        (Label("y", kind="regression", optional=False), None, "the label is missing"),
        (Label("y", kind="multiclass", classes=[1, "{b}"]), 7, r"7 is not among the classes \[1, '\{b\}'\]"),
    ],
)
def test_a_bad_value_is_named(label, value, message):
    with pytest.raises(mt.InputError, match=f"row 2, column 'y': .*{message}"):
        targets(label, [1, value])


@pytest.mark.parametrize("classes", [[1, 2.5, 3], ["1", "2.5", "3"]])
def test_every_format_gives_the_same_targets(tmp_path, classes):
    frame = pd.DataFrame(
        {
            "id": 1,
            "stars": [3, None, 2.5, 1],
            "seen": [True, False, True, False],
            "event": ["a.b", "c", None, "c"],
        }
    )
    labels = [
        Label("stars", kind="multiclass", classes=classes),
        Label("seen", kind="multiclass", classes=["True", "False"]),
        Label("hit", column="event", one_of=["a.b"]),
    ]
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    sets = [mt.data.files(path, ids=["id"], labels=labels) for path in tmp_path.iterdir()]
    for data in [*sets, mt.data.frame(frame, ids=["id"], labels=labels)]:
        expected = np.array([[2, 0, 1], [NAN, 1, 0], [1, 0, NAN], [0, 1, 0]])
        assert next(data.batches()).labels.numpy() == pytest.approx(expected, nan_ok=True)


def test_words_keep_their_points_and_commas_among_decimal_commas(tmp_path):
    (tmp_path / "a.csv").write_text("id;y;w\n1;a.b;0,5\n2;1,2;2\n")
    label = Label("y", kind="multiclass", classes=["1,2", "a.b"])
    batch = next(
        mt.data.files(tmp_path / "a.csv", ids=["id"], labels=[label], weight="w", decimal=",").batches()
    )
    assert (batch.labels.tolist(), batch.weights.tolist()) == ([[1], [0]], [0.5, 2])


def test_given_follows_a_chain_and_to_frame_shows_what_is_trained_on():
    columns = {"id": [1] * 4, "click": [0, 1, 1, None], "event": ["buy", "buy", "view", "buy"]}
    labels = [
        Label("click"),
        Label("bought", column="event", one_of=["buy"], given="click"),
        Label("pay", kind="multiclass", classes=["card", "cash"], given="bought"),
    ]
    frame = mt.data.frame(columns | {"pay": ["card", "cash", "-", "-"]}, ids=["id"], labels=labels).to_frame()
    assert frame["bought"].tolist() == [None, 1, 0, None]
    assert frame["pay"].fillna("").tolist() == ["", "cash", "", ""]
    assert frame["event"].tolist() == columns["event"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([{"name": "y", "kind": "multiclass"}], "list its values in `classes`"),
        ([{"name": "y", "classes": [1, 2]}], 'classes go with kind="multiclass"'),
        ([{"name": "y", "kind": "multiclass", "classes": [1, "1"]}], "has a value twice"),
        ([{"name": "y", "at_least": 1, "one_of": [1]}], "give only one of at_least and one_of"),
        ([{"name": "y", "kind": "regression", "at_least": 1}], "make a binary label"),
        ([{"name": "y", "one_of": "buy"}], "one_of is a list"),
        ([{"name": "y", "weight": -1}], "weight is a number, at least 0"),
        ([{"name": "y", "weight": 0}], "nothing to learn"),
        ([{"name": "y", "atleast": 1}], "no setting 'atleast'"),
        ([{"name": "y", "given": "z"}, "z"], "must name a binary label listed before it"),
        (
            [{"name": "y", "column": "id", "at_least": 1}],
            "column 'id' of the label 'y' is also read by a feature",
        ),
    ],
)
def test_a_wrong_label_is_refused(labels, message):
    with pytest.raises(mt.InputError, match=message):
        Features(["id"], labels=labels)


def test_labels_survive_every_way_of_copying_features():
    labels = ["click", Label("like"), Label("stars", kind="multiclass", classes=range(1, 6), weight=0.5)]
    features = Features(["id"], labels=labels, weight="w", group="id")
    copies = [
        Features.from_json(json.loads(json.dumps(features.to_json()))),
        dataclasses.replace(features, ids=["id"]),
        features.plus(),
        features.replacing(lambda spec: spec),
    ]
    assert copies == [features] * 4 and features.labels == ("click", "like", "stars")
    assert features != Features(["id"], labels=features.labels, weight="w", group="id")
    assert dataclasses.replace(features, labels=["stars"]).label_specs == (labels[2],)
    plain = Features(["id"], labels=["click"]).to_json()
    assert plain["labels"] == ["click"] and not plain.keys() & {"weight", "group"}


def test_weights_and_groups_reach_the_batch_after_a_shuffle():
    columns = {"id": [1, 2, 3], "y": [0, 1, 0], "w": [0, 2.5, 3], "session": [7, None, 9]}
    batch = next(
        mt.data.frame(columns, ids=["id"], labels=["y"], weight="w", group="session").shuffled().batches()
    )
    rows = zip(batch.ids["id"].ids.tolist(), batch.weights.tolist(), batch.groups.tolist(), strict=True)
    assert sorted(rows) == [(1, 0, 7), (2, 2.5, NO_GROUP), (3, 3, 9)]


@pytest.mark.parametrize("weight", [-1, None, np.inf, "heavy"])
def test_a_bad_weight_is_refused(weight):
    with pytest.raises(mt.InputError, match="row 2, column 'w': a weight is a number from 0"):
        mt.data.frame({"id": [1, 2], "y": [0, 1], "w": [1, weight]}, ids=["id"], labels=["y"], weight="w")


@pytest.mark.parametrize(
    ("label", "message"),
    [
        (Label("y", kind="regression"), "needs `boundaries`"),
        (Label("y", kind="multiclass", classes=[1, 2]), "classes"),
    ],
)
def test_a_rate_must_suit_its_label(label, message):
    with pytest.raises(mt.InputError, match=message):
        Features(["id"], labels=[label], statistics=[Statistic("rate", key="id")])
