"""What the catalogue holds, and that it goes wherever rows go."""

import copy
import dataclasses

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import monolith_torch as mt
from monolith_torch.features import Bag, Buckets, IdSpec, Ragged, Vector
from tests.retrieval.runs import aisles_of, assert_same_top, data_of, purchases, trainer_of, two_tower

USERS = {"user": range(20)}


def items_of(trainer):
    return set(trainer.recommend({"user": None}, k=1000)["item"])


@pytest.mark.parametrize(
    "items",
    [
        [7, -3, 2**62],
        ["007", "7", "1.0", "it\u2019s", "é" * 500, "=1+1"],
        [b"\xff\x00", b"plain"],
    ],
    ids=["integers", "text", "bytes"],
)
def test_items_come_back_as_they_were_spelled(items):
    data = mt.data.frame({"user": [1] * len(items), "item": items}, ids=["user", "item"])
    assert items_of(trainer_of(two_tower(data)).fit(data)) == set(items)


def test_whole_numbers_are_integers_however_they_were_stored():
    for items in (["1", " 2"], [1.0, 2.0, np.nan], pd.Categorical([1, 2]), pa.array([1, 2], pa.uint8())):
        data = mt.data.frame({"user": [1] * len(items), "item": items}, ids=["user", "item"])
        assert items_of(trainer_of(two_tower(data)).fit(data)) == {1, 2}


@pytest.mark.parametrize(("shuffle", "timestamp"), [(False, "ts"), (True, "ts"), (None, None)])
def test_an_item_has_its_latest_features_and_a_missing_value_erases_none(shuffle, timestamp):
    log = purchases(2000).assign(price=np.arange(2000) + 0.1, tags=[[n, -n] for n in range(2000)])
    log["text"] = [[n, 0.5] for n in range(2000)]
    log.loc[1500:, "aisle"] = None
    data = data_of(
        log,
        ids=["user", "item", "aisle", Bag("tags")],
        numbers=["price", Vector("text", size=2)],
        timestamp=timestamp,
    )
    model = two_tower(data, item_features=["aisle", "price", "tags", "text"])
    trainer_of(model).fit(data, shuffle=shuffle)
    side, latest = model.features.item_side, log.groupby("item", as_index=False).last()
    expected = side.encode(side.tabulate(latest), labelled=False)
    kept = model.catalogue.raw(Ragged.from_arrow(expected["item"]).ids.copy())
    assert side.encode(kept, labelled=False).to_pydict() == expected.to_pydict()


def test_an_item_with_side_features_alone_goes_to_those_who_like_them():
    data = data_of(purchases(), ids=["user", "item", "aisle"])
    model = two_tower(data, item_features=["aisle"])
    trainer = trainer_of(model).fit(data, epochs=2)
    model.add_items(
        {"item": [f"sku-{n}" for n in range(100, 105)], "aisle": [f"aisle {n}" for n in range(5)]}
    )
    top = trainer.recommend(USERS, k=13)
    new = top[top["item"].str.len() == 7]
    assert list(new["query"]) == list(range(20)) and (aisles_of(new["item"]) == new["query"] % 5).all()
    trainer.fit(data_of(purchases(seed=1), ids=["user", "item", "aisle"]))
    assert "sku-100" not in model.tables["item"] and "sku-100" in items_of(trainer)
    with pytest.raises(mt.InputError, match="no item_features"):
        two_tower(data_of(purchases(9))).add_items({"item": [1]})


def test_a_listed_item_is_as_popular_as_any_newcomer_once_it_comes():
    model = two_tower(
        data := data_of(purchases(3000), ids=["user", "item", "aisle"]), item_features=["aisle"]
    )
    model.add_items({"item": "listed", "aisle": "aisle 1"})
    launch = purchases(20, start=1.8e9).assign(item=["listed", "unlisted"] * 10)
    trainer_of(model).fit(data).fit(data_of(launch, ids=["user", "item", "aisle"]))
    seen, _ = model.catalogue.frequencies(mt.features.to_ids(["listed", "unlisted"]).ids)
    assert len(set(model.catalogue.popularity(seen))) == 1


def test_a_loaded_model_takes_items_too(shop):
    (run := mt.load(shop)).model.add_items({"item": "new", "aisle": "aisle 1", "price": 2})
    bought = mt.data.frame(purchases(1).assign(user=1, item="new"), features=run.features)
    assert run.evaluate(bought, metrics=["recall@20"])["recall@20"] == 1
    assert "new" in set(run.recommend({"user": 1}, k=20)["item"])


def test_admission_counts_events_and_not_sampled_negatives():
    log = purchases(3000, items=1000)
    counts = log["item"].value_counts()
    plain, sided = data_of(log), data_of(log, ids=["user", "item", "aisle"])
    trainer = trainer_of(two_tower(plain, table={"min_count": 4})).fit(plain)
    assert items_of(trainer) == set(counts.index[counts >= 4])
    trainer = trainer_of(two_tower(sided, item_features=["aisle"], table={"min_count": 4})).fit(sided)
    assert items_of(trainer) == set(counts.index) and len(trainer.model.tables["item"]) == sum(counts >= 4)


@pytest.mark.parametrize("sides", [[], ["aisle"]])
def test_an_item_expires_with_its_row_though_it_is_sampled(sides):
    log = purchases()
    log = log[(log["item"] != "sku-0") | (log.index < 3000)]
    data = data_of(log, ids=["user", "item", *sides])
    trainer = trainer_of(two_tower(data, item_features=sides, table={"expire_after": 2000})).fit(data)
    assert items_of(trainer) == set(log["item"]) - {"sku-0"}
    assert "sku-0" not in trainer.model.tables["item"] and len(trainer.model.catalogue) == 59


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_a_cap_holds_for_the_catalogue(eviction):
    data = data_of(purchases(items=1000))
    table = {"per_feature": {"item": {"max_rows": 300, "eviction": eviction}}}
    trainer = trainer_of(two_tower(data, table=table, negatives=50)).fit(data)
    items = items_of(trainer)
    assert len(trainer.model.catalogue) <= 300 and len(items) > 290
    assert all(item in trainer.model.tables["item"] for item in items)


def test_a_state_dict_and_a_copy_have_it(shop):
    run = mt.load(shop)
    fresh = mt.models.TwoTower(run.features, **run.model.arguments)
    fresh.load_state_dict(run.model.state_dict())
    for model in (fresh, copy.deepcopy(run.model)):
        assert_same_top(mt.Trainer(model).recommend(USERS), run.recommend(USERS))


def test_a_run_that_is_stopped_and_resumed_ends_as_an_unbroken_one(tmp_path):
    data = data_of(purchases(3000, items=500), ids=["user", "item", "aisle"])
    train, valid = data.split_by_time(0.8)

    class Stop(mt.callbacks.Callback):
        def on_step(self, trainer, step):
            if step.number % 7 == 0:
                trainer.stop.set()

    def fit(**options):
        model = two_tower(data, item_features=["aisle"], negatives=30)
        return trainer_of(model, **options).fit(train, 2, validation=valid, patience=1)

    while (resumed := fit(run_dir=tmp_path, resume=True, snapshot_every=3, callbacks=[Stop()])).stopped:
        pass
    whole = fit()
    pd.testing.assert_frame_equal(resumed.recommend(USERS), whole.recommend(USERS), check_exact=True)
    assert resumed.metrics["validation"] == whole.metrics["validation"]


def test_a_warm_start_keeps_the_items_and_reads_them_in_its_own_way(shop):
    log = purchases(300).assign(colour="red")
    bands = Buckets("band", column="price", boundaries=[30])
    data = data_of(log, ids=["user", "item", "colour", bands, "aisle"], numbers=["price"])
    model = two_tower(data, item_features=["colour", "aisle", "price"])
    trainer = trainer_of(model, warm_start=shop)
    assert_same_top(trainer.recommend(USERS), mt.load(shop).recommend(USERS))
    [kept] = model.catalogue.raw(mt.features.to_ids(["sku-7"]).ids).to_pylist()
    assert kept == {"item": "sku-7", "colour": "", "price": "8", "aisle": "aisle 2"}
    assert trainer.fit(data).model.tables["band"].ids().tolist() == [0, 1]


@dataclasses.dataclass(frozen=True)
class Initial(IdSpec):
    """It can tell a number from its text."""

    def encode(self, columns):
        return mt.features.to_ids([repr(each)[:8] for each in columns.column(self.name).to_pylist()])


def test_a_feature_of_ones_own_must_read_what_the_catalogue_keeps():
    def fit(name):
        data = data_of(purchases(300), ids=["user", "item", Initial(name)])
        return trainer_of(two_tower(data, item_features=[name])).fit(data)

    assert len(fit("aisle").model.tables["aisle"]) == 5
    with pytest.raises(mt.InputError, match="'price' gives other values from text"):
        fit("price")


def test_on_parameter_servers_it_is_the_same():
    data = data_of(purchases(1000), ids=["user", "item", "aisle"])
    alone = trainer_of(two_tower(data, item_features=["aisle"])).fit(data)
    model = two_tower(data, item_features=["aisle"])
    with mt.local_cluster(model, servers=2):
        trainer = trainer_of(model).fit(data)
        assert_same_top(trainer.recommend(USERS), alone.recommend(USERS))
    assert_same_top(trainer.recommend(USERS), alone.recommend(USERS))
