import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import monolith_torch as mt
from monolith_torch.export import write_vectors
from monolith_torch.features import Bag, Cross, History, Id, Lookup, Sequence
from tests.cli.commands import run

ITEMS = ["0196", "196", "sku é", "=1+1", "18446744073709551615", *(f"sku-{number}" for number in range(15))]


@pytest.fixture(scope="module")
def log():
    random = np.random.default_rng(0)
    user, item = random.integers(30, size=1200), random.integers(len(ITEMS), size=1200)
    columns = {
        "user": user,
        "item": np.array(ITEMS)[item],
        "shop": item % 4,
        "tags": [f"a|t{n}" for n in item % 3],
    }
    return pd.DataFrame(columns | {"click": (user + item) % 2, "ts": 1_700_000_000 + np.arange(1200)})


def saved(folder, model, data):
    mt.Trainer(model, progress=False).fit(data).save(folder)
    return mt.load(folder, model=model)


@pytest.fixture(scope="module")
def ranker(log, tmp_path_factory):
    colours = Lookup("colour", key="shop", table_key="shop_id").filled(
        {"shop_id": range(4), "colour": ["red", "blue", "red", "green"]}
    )
    ids = ["user", "item", "shop", Sequence("tags", length=1), Cross("pair", ["user", "shop"]), colours]
    data = mt.data.frame(log, ids=ids, labels=["click"])
    folder = tmp_path_factory.mktemp("run")
    return saved(folder, mt.models.DeepFM(data.features, dim=4), data), folder


@pytest.fixture
def exported(tmp_path):
    def exported(predictor, **options):
        count = write_vectors(predictor, tmp_path / "out.parquet", **options)
        frame = pd.read_parquet(tmp_path / "out.parquet")
        assert len(frame) == count and frame.columns[-1] == "vector"
        return frame, np.stack(frame.vector)

    return exported


def test_a_files_ids_keep_their_spelling_and_order_once_each_and_unknown_ones_are_counted(
    ranker, tmp_path, capsys
):
    predictor, folder = ranker
    listed = [*ITEMS[::-1], "new", "", *ITEMS]
    pd.DataFrame({"title": "x", "Item": listed}).to_csv(tmp_path / "items.csv", index=False, sep=";")
    run(
        "export",
        f"run_dir={folder}",
        "table=item",
        f"input={tmp_path}/items.csv",
        f"output={tmp_path}/v.parquet",
    )
    frame = pd.read_parquet(tmp_path / "v.parquet")
    assert list(frame) == ["item", "vector"] and list(frame["item"]) == ITEMS[::-1]
    np.testing.assert_array_equal(
        np.stack(frame.vector), predictor.model.tables["item"].read(ITEMS[::-1], "vector")
    )
    assert "1 of 21 ids are unknown to the model, such as 'new'" in capsys.readouterr().err


def test_a_table_of_integers_needs_no_file_and_one_of_hashes_does(ranker, exported):
    frame, vectors = exported(ranker[0], table="user")
    assert list(frame.user) == list(range(30))
    np.testing.assert_array_equal(vectors, ranker[0].model.tables["user"].read(range(30), "vector"))
    with pytest.raises(mt.InputError, match="input=FILE"):
        exported(ranker[0], table="item")


def test_ids_come_from_lists_and_from_a_side_tables_column(ranker, exported):
    assert list(exported(ranker[0], table="shop", input={"shop_id": [3, 1]})[0].shop) == [3, 1]
    frame, vectors = exported(ranker[0], table="tags", input={"tags": ["t2|| t0", None, "t0|t1"]})
    assert list(frame.tags) == ["t2", "t0", "t1"]
    np.testing.assert_array_equal(vectors, ranker[0].model.tables["tags"].read(list(frame.tags), "vector"))
    assert list(exported(ranker[0], table="colour", input={"colour": ["green", "red"]})[0].colour) == [
        "green",
        "red",
    ]


def test_a_shared_table_gives_the_ids_of_all_its_columns_whatever_their_types(tmp_path, exported):
    edges = pa.table({"src": pa.array(["a", "7"], pa.string_view()), "dst": [7, 8], "click": [0, 1]})
    data = mt.data.frame(edges, ids=[Id("src", table="node"), Id("dst", table="node")], labels=["click"])
    predictor = saved(tmp_path / "run", mt.models.DCNv2(data.features), data)
    assert list(exported(predictor, table="node", input=edges)[0].node) == ["a", "7", "8"]
    assert list(exported(predictor, table="node", input=edges.select(["src"]))[0].node) == ["a", "7"]


@pytest.mark.parametrize("table", [{"hashing": "qr", "buckets": 4}, {"precision": "bfloat16"}])
def test_a_vector_is_what_the_model_looks_up(log, tmp_path, exported, table):
    data = mt.data.frame(log, ids=["user", Bag("tags")], labels=["click"])
    predictor = saved(tmp_path / "run", mt.models.DCNv2(data.features, table=table), data)
    with torch.no_grad():
        looked_up = predictor.model.embed(next(data.batches(2000)))[0]["user"][
            log.user.drop_duplicates().index
        ]
    np.testing.assert_allclose(exported(predictor, table="user", input=log)[1], looked_up, atol=1e-7)


@pytest.mark.parametrize("kind", [mt.models.TwoTower, mt.models.SASRec])
def test_the_dot_product_of_the_towers_vectors_is_the_score_of_recommend(log, tmp_path, exported, kind):
    data = mt.data.frame(log, ids=["user", "item", "shop"], timestamp="ts")
    predictor = saved(tmp_path / "run", kind(data.features, 8, item_features=["shop"]), data)
    items, item_vectors = exported(predictor)
    users, user_vectors = exported(predictor, tower="query", input=log)
    assert sorted(items["item"]) == sorted(ITEMS) == sorted(exported(predictor, table="item")[0]["item"])
    assert list(users) == ["user", "vector"] and list(users.user) == list(log.user.drop_duplicates())
    top = predictor.recommend(users[["user"]], k=len(ITEMS))
    scores = pd.DataFrame(user_vectors @ item_vectors.T, columns=items["item"])
    np.testing.assert_allclose(
        top.pivot(index="query", columns="item", values="score")[ITEMS], scores[ITEMS], atol=1e-4
    )

    by_item = dict(zip(items["item"], item_vectors, strict=True))
    np.testing.assert_allclose(exported(predictor, input={"item": ["196"]})[1][0], by_item["196"], atol=1e-6)
    _, (same, moved, new) = exported(predictor, input={"item": ["196", "0196", "new"], "shop": [1, 3, 3]})
    np.testing.assert_allclose(same, by_item["196"], atol=1e-6)
    assert not np.allclose(moved, by_item["0196"]) and new[:-1].any()
    for history in predictor.features.histories:
        with pytest.raises(mt.InputError, match="stored ones"):
            exported(predictor, tower="query", input={"user": [1], f"{history.name}.item": ["196"]})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "tables are user, item"),
        ({"table": "items"}, "no table 'items'"),
        ({"tower": "item"}, "no towers"),
        ({"table": "pair", "input": {"pair": [1]}}, "computed from the data"),
        ({"table": "item", "input": {"item": ["SKU-1"]}}, "knows none of the ids, such as 'SKU-1'"),
        ({"table": "item", "input": {"sku": ["sku-1"]}}, "item"),
        ({"table": "item", "input": "out.parquet"}, "would replace the input"),
        ({"table": "item", "input": "*.parquet"}, "would replace the input"),
    ],
)
def test_bad_input_is_named_and_the_old_file_stays(ranker, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out.parquet").write_text("old")
    with pytest.raises(mt.InputError, match=cause):
        write_vectors(ranker[0], "out.parquet", **options)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_querys_vector_is_as_of_now_whatever_the_times_in_the_file(log, tmp_path, exported):
    recent = History("recent", key="user", of=["item"])
    data = mt.data.frame(log, ids=["user", "item", recent], timestamp="ts")
    predictor = saved(tmp_path / "run", mt.models.TwoTower(data.features, 8), data)
    assert predictor.features.past.timestamp == "ts"
    untimed = exported(predictor, tower="query", input=log[["user"]])[1]
    np.testing.assert_array_equal(exported(predictor, tower="query", input=log)[1], untimed)
