"""One suite of checks for every model."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch

import monolith_torch as mt
from monolith_torch.features import Bag, Cross, LogBuckets, QuantileBuckets, Sequence, Statistic
from tests.models.own import MODELS
from tests.training.runs import assert_same_weights, trainer_of

pytestmark = pytest.mark.parametrize("kind", MODELS)

EVERY_KIND = mt.Features(
    ids=[
        "user",
        "item",
        Bag("tags"),
        Sequence("seen", length=3),
        LogBuckets("magnitude", "price"),
        QuantileBuckets("band", "price"),
        Cross("taste", ["user", "tags"]),
    ],
    numbers=["price"],
    labels=["click", "buy"],
    statistics=[Statistic("item_rate", key="item")],
)


def shop(rows=6000):
    """Clicks follow the user and the item, and purchases the price."""
    random = np.random.default_rng(0)
    users, items, price = random.integers(40, size=rows), random.integers(30, size=rows), random.random(rows)
    frame = {
        "user": users * 2**57,
        "item": [f"item {item}" for item in items],
        "tags": random.choice(["a|b", "c", ""], rows),
        "seen": random.choice(["1|2|3|4", "5", ""], rows),
        "price": 1000 * price,
        "click": random.random(rows) < 0.05 + 0.45 * (users % 2 + items % 2),
        "buy": random.random(rows) < price**2,
    }
    return pd.DataFrame(frame)


def fitted(kind, features=EVERY_KIND, rows=300, seed=0):
    torch.manual_seed(seed)
    return trainer_of(kind(features)).fit(mt.data.frame(shop(rows), features=features))


def test_it_learns_each_label(kind):
    train, test = mt.data.frame(shop(), features=EVERY_KIND).split_by_time(0.8)
    torch.manual_seed(0)
    metrics = trainer_of(kind(EVERY_KIND), batch_size=50).fit(train).evaluate(test)
    # The truth scores 0.84 for clicks and 0.87 for purchases.
    assert metrics["click"]["auc"] > 0.8 and metrics["buy"]["auc"] > 0.8


def test_every_parameter_and_table_is_trained(kind):
    torch.manual_seed(0)
    untrained, model = kind(EVERY_KIND), fitted(kind).model
    for before, after in zip(mt.dense_parameters(untrained), mt.dense_parameters(model), strict=True):
        assert not torch.equal(before, after)
    assert all(len(model.tables[name]) for name in [*EVERY_KIND.id_names, "item_rate"])


def test_a_seed_fixes_the_run(kind):
    assert_same_weights(fitted(kind).model, fitted(kind).model)


def test_a_saved_model_predicts_each_row_on_its_own_and_does_not_change(kind, tmp_path):
    trainer = fitted(kind)
    trainer.save(tmp_path)
    predictor, rows = mt.load(tmp_path), shop(20).drop(columns=["click", "buy"])
    rows.loc[0], rows.loc[1, "item"] = [-1, "new", "new", "new", 1e30], None
    together = predictor.predict(rows)
    assert together.shape == (20, 2) and ((together >= 0) & (together <= 1)).all()
    np.testing.assert_allclose(
        [predictor.predict(rows[i : i + 1])[0] for i in range(20)], together, atol=1e-5
    )
    assert predictor.predict(rows[:0]).shape == (0, 2)
    assert_same_weights(predictor.model, trainer.model)


def test_one_id_and_one_label_are_enough_and_a_copy_saves(kind, tmp_path):
    trainer = fitted(kind, mt.Features(ids=["user"], labels=["click"]), rows=101)
    trainer_of(copy.deepcopy(trainer.model)).save(tmp_path)
    assert_same_weights(mt.load(tmp_path).model, trainer.model)
    assert mt.load(tmp_path).predict({"user": [0, 1]}).shape == (2,)


def test_table_options_reach_the_tables(kind):
    model = kind(EVERY_KIND, table={"min_count": 2, "per_feature": {"user": {"max_rows": 5}}})
    for name, cap in [("user", 5), ("item", None)]:
        assert (model.tables[name].config.min_count, model.tables[name].config.max_rows) == (2, cap)
    with pytest.raises(mt.InputError, match="no option 'max_row'"):
        kind(EVERY_KIND, table={"max_row": 5})
