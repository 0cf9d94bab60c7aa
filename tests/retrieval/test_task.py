"""The sampled softmax and its frequencies, against the whole softmax and true rates."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional

import monolith_torch as mt
from monolith_torch.features import Cross, Label, Lookup, Sequence, Statistic, Vector
from tests.retrieval.runs import aisles_of, data_of, purchases, trainer_of, two_tower
from tests.training.test_devices import STEADY, device  # noqa: F401


def whole_softmax(model, batch):
    """Each row's logits for all items, and its own item's."""
    ids, catalogue = model.catalogue.ids(), model.catalogue
    popularity = torch.from_numpy(catalogue.popularity(catalogue.frequencies(ids)[0]))
    return model.query_vectors(batch)[0] @ model.item_vectors(ids)[0].T + popularity, model(batch)[:, 0]


@torch.no_grad()
def test_with_a_small_catalogue_the_loss_is_the_whole_softmax_whatever_repeats():
    data = data_of(purchases())
    with torch.enable_grad():
        model = trainer_of(two_tower(data)).fit(data).model.eval()
    for log in (purchases(300, seed=1), purchases(300, users=1), purchases(1).loc[[0] * 50]):
        batch = next(data_of(log).batches())
        contrast, (logits, own) = model.contrast(batch), whole_softmax(model, batch)
        losses = functional.cross_entropy(contrast.logits, contrast.targets, reduction="none")
        torch.testing.assert_close(losses, logits.logsumexp(dim=1) - own, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("negatives", "run"), [(0, 1), (40, 1), (40, 32), (40, 64)])
def test_a_sample_stands_for_the_whole_catalogue(negatives, run):
    """Each user has a `run` of rows, in batches of 64."""
    data = data_of(purchases(20_000, items=400))
    model = trainer_of(two_tower(data, negatives=negatives)).fit(data).model.eval()
    log, ratios = purchases(12_800, items=400, seed=1), []
    log = log.sort_values("user", key=np.random.default_rng(0).permutation(100).take)
    log = log.iloc[np.random.default_rng(0).permutation(np.arange(len(log)).reshape(-1, run)).ravel()]
    with torch.no_grad():
        for batch in list(data_of(log).batches(64)) * 2:
            sampled, whole = model.contrast(batch).logits, whole_softmax(model, batch)[0]
            ratios.append((sampled.logsumexp(dim=1) - whole.logsumexp(dim=1)).exp().mean())
    assert np.mean(ratios) == pytest.approx(1, abs=0.1)


def test_a_late_newcomer_and_an_item_in_every_batch_get_their_rates():
    random, rows = np.random.default_rng(0), 40_000
    item = np.where(random.random(rows) < 0.3, -1, random.integers(200, size=rows))
    item[-4000:][random.random(4000) < 0.01] = -2
    item[:-20_000][random.random(rows - 20_000) < 0.05] = -3
    data = data_of({"user": random.integers(100, size=rows), "item": item, "ts": np.arange(rows)})
    catalogue = trainer_of(two_tower(data)).fit(data, shuffle=False).model.catalogue
    seen, _ = catalogue.frequencies(np.array([-1, -2, -3, *range(200)]))
    everywhere, newcomer, faded, *usual = seen.shares(catalogue.examples)
    assert everywhere == pytest.approx(0.3, rel=0.2) and newcomer == pytest.approx(0.01, rel=0.3)
    assert faded < 0.002 and np.mean(usual) == pytest.approx(0.7 / 200, rel=0.1)


@pytest.mark.parametrize("order", ["shuffled", "by user", "by user, and kept so"])
def test_the_defaults_learn_in_any_order(order):
    log = purchases(12_000, users=30)
    log = log if order == "shuffled" else log.sort_values("user").assign(ts=np.arange(len(log)))
    data = data_of(log)
    trainer = mt.Trainer(mt.models.TwoTower(data.features), progress=False)
    trainer.fit(data, **{"epochs": 2, "shuffle": False} if "kept" in order else {})
    top = trainer.recommend({"user": range(30)}, k=5)
    assert (aisles_of(top["item"]) == top["query"] % 5).mean() > 0.95


def test_only_a_labels_positives_are_learned_from():
    log = pd.concat([purchases().assign(stars=5), purchases(seed=1).assign(stars=1)], ignore_index=True)
    log.loc[log.stars == 1, "user"] += np.where(np.arange(6000) % 2, 1, 1000)
    data = data_of(log, labels=[Label("liked", column="stars", at_least=4)])
    trainer = trainer_of(two_tower(data)).fit(data, epochs=2)
    top = trainer.recommend({"user": range(100)}, k=5)
    assert (aisles_of(top["item"]) == top["query"] % 5).mean() > 0.95
    assert len(trainer.model.tables["user"]) == 100
    with pytest.raises(mt.InputError, match="none of the 6,000 training examples has a value of 'item' and"):
        trainer_of(two_tower(data)).fit(data_of(log[log.stars == 1], labels=data.features.label_specs))


def test_any_features_go_on_either_side(tmp_path):
    log = purchases(3000).assign(hour=lambda f: f.ts % 24, last=lambda f: f["item"].shift(fill_value=""))
    log["text"] = [[number, 1.0] for number in log.price]
    log["tags"] = [["a", each] for each in log.aisle]
    brands = Lookup("brand", key="item").filled({"item": ["sku-1", "sku-2"], "brand": ["x", "y"]})
    features = mt.Features(
        ["user", "item", mt.features.Bag("tags"), Sequence("last", table="item"), brands],
        ["hour", Vector("text", size=2)],
        timestamp="ts",
        statistics=[Statistic("sold", key="item", kind="count"), Statistic("busy", key="user", kind="count")],
    )
    data = mt.data.frame(log, features=features)
    table = {"per_feature": {"tags": {"dim": 3}}}
    model = two_tower(data, item_features=["tags", "text"], hidden=[8], table=table)
    assert list(model.item_dims) == ["item", "tags", "brand", "sold"]
    before = [each.clone() for each in mt.dense_parameters(model)]
    trainer_of(model).fit(data).save(tmp_path)
    assert not any(map(torch.equal, before, mt.dense_parameters(model)))
    run, query = mt.load(tmp_path), {"user": 3, "hour": 5, "last": "sku-8|sku-3"}
    top = run.recommend(query, k=60)
    pairs = top.merge(log.drop_duplicates("item")[["item", "tags", "text"]]).assign(**query)
    np.testing.assert_allclose(run.predict(pairs), top.score, atol=1e-5)
    assert len(top) == 60 and top.score.is_monotonic_decreasing


def test_an_items_feature_on_the_querys_side_is_refused_before_anything_is_saved(tmp_path):
    log = purchases(1000).assign(hour=lambda f: f.index // 100)
    data = data_of(log, ids=["user", "item", "aisle", "hour"], numbers=["price"])
    with pytest.raises(mt.InputError, match="'price' is on the query's side"):
        trainer_of(two_tower(data), run_dir=tmp_path).fit(data)
    assert not list(tmp_path.glob("snapshots/*"))
    # The aisle follows from the user too, and the hour from neither.
    for options in ({"item_features": ["price"]}, {"query_features": ["price"]}):
        assert trainer_of(two_tower(data, **options)).fit(data).step == 4


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        ({}, {"item_features": ["colour"]}, "item_features names 'colour', and the features are user, item"),
        ({}, {"item": "sku"}, "item='sku': it must be one of the plain ids, user, item"),
        ({"ids": ["a", "b"]}, {}, "name the feature to recommend"),
        ({"ids": ["a", "b", "item"]}, {}, "model.user=.* a, b"),
        ({"ids": ["item"]}, {}, "a query needs one too"),
        ({"ids": ["user", "item", Cross("both", ["user", "item"])]}, {}, "each tower sees one side alone"),
        ({"labels": ["click", "buy"]}, {}, "set `label` to.* click, buy"),
        ({"labels": [Label("time", kind="regression")]}, {}, "Leave the labels out"),
        ({}, {"temperature": 0}, "temperature=0 must be above 0"),
        ({}, {"negatives": 10**6}, "from 0 to 16,384"),
    ],
)
def test_a_bad_model_is_refused(features, options, message):
    with pytest.raises(mt.InputError, match=message):
        mt.models.TwoTower(mt.Features(**{"ids": ["user", "item"]} | features), **options)


def test_weights_and_a_loss_of_ones_own_apply():
    log, models = purchases(600).assign(one=1.0, two=2.0), []

    def doubled(logits, targets):
        return 2 * functional.cross_entropy(logits, targets, reduction="none")

    for weight, loss in (("one", doubled), ("two", None), ("one", None)):
        data = data_of(log, weight=weight)
        models.append(trainer_of(two_tower(data), loss=loss).fit(data).model.tables["user"].read(range(100)))
    assert torch.allclose(models[0], models[1]) and not torch.allclose(models[0], models[2], atol=1e-3)


def test_a_loop_of_ones_own_trains_as_the_trainer_does():
    data, settings = data_of(purchases(1024)), {"rows": {"name": "sgd", "lr": 1.0}}
    trainer = trainer_of(two_tower(data), optimizer=settings).fit(data, shuffle=False)
    model = two_tower(data)
    optimizer = mt.optim.SGD(mt.sparse_parameters(model), lr=1.0)
    for batch in data.with_features(model.features).batches(256):
        _, logits, targets = model.contrast(batch)
        optimizer.zero_grad()
        functional.cross_entropy(logits, targets).backward()
        optimizer.step()
        model.take_in(model.sightings(batch))
    torch.testing.assert_close(*(each.tables["user"].read(range(100)) for each in (model, trainer.model)))


def test_it_trains_and_recommends_on_another_device(device):  # noqa: F811
    data, results = data_of(purchases(600), numbers=["price"]), []
    for place in ("cpu", device):
        model = two_tower(data, item_features=["price"], negatives=20)
        model.item_tower.own_id = None  # the devices draw other random numbers
        trainer = trainer_of(model, optimizer=STEADY, device=place).fit(data)
        results.append([*trainer.recommend({"user": 1}).score, *trainer.evaluate(data, seen=()).values()])
    np.testing.assert_allclose(*results, atol=1e-4)
