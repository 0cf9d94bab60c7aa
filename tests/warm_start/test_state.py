"""What a warm start takes along besides weights, and what it leaves behind."""

import logging
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import monolith_torch as mt
from monolith_torch.features import (
    Buckets,
    Cross,
    Id,
    Label,
    Lookup,
    Number,
    QuantileBuckets,
    Statistic,
    Vector,
)
from monolith_torch.training.warm_start.matching import redefined
from tests.training.runs import assert_same_weights, trainer_of
from tests.warm_start.runs import ROWS, assert_same_outputs, data_of, features, outputs, trained, warmed

DEEPFM = partial(mt.models.DeepFM, dim=4, hidden=[8])
WIDER = features(ids=["city", "user", "item"], numbers=["age", "price"])


def dense_state(trainer, name):
    return trainer.optimizer.optimizers[-1].state[trainer.model.get_parameter(name)]


@pytest.mark.parametrize("rule", ["adagrad", "adam", "ftrl", "rowwise_adagrad"])
def test_with_everything_reordered_it_trains_on_as_the_old_run_does(rule, tmp_path):
    build = partial(DEEPFM, table={"min_count": 76, "expire_after": "1h"})
    parts = {"ids": ["user", "item"], "numbers": ["price", "age"], "labels": ["click", "buy"]}
    more = {"timestamp": "time", "statistics": [Statistic("rate", key="item", of="click")]}
    options = {"optimizer": {"rows": {"name": rule}}}
    old = trained(tmp_path, build, features(**parts, **more), **options)
    assert 0 < len(old.model.tables["user"]) < 8
    new = warmed(tmp_path, build, features(**{k: v[::-1] for k, v in parts.items()}, **more), **options)
    for trainer in (old, new):
        trainer.fit(data_of(trainer.features, ROWS[600:900]))
    assert_same_outputs(new, old)
    assert new.model.tables["user"].stats()["refused"] == old.model.tables["user"].stats()["refused"]
    assert new.model.state_dict()["tables.rows.user.history"].equal(
        old.model.state_dict()["tables.rows.user.history"]
    )


def test_added_weights_take_steps_of_the_usual_size_and_kept_ones_keep_their_moments(tmp_path):
    old = trained(tmp_path, DEEPFM, features(), batch_size=4, optimizer={"dense": {"betas": [0.9, 0.99]}})
    new = warmed(tmp_path, DEEPFM, WIDER, optimizer={"dense": {"betas": [0.9, 0.99]}})
    before, after = (dense_state(each, "first_order.weight") for each in (old, new))
    for name, beta in {"exp_avg": 0.9, "exp_avg_sq": 0.99}.items():
        expected, found = (each[name] / (1 - beta ** each["step"]) for each in (before, after))
        torch.testing.assert_close(found, torch.cat([0 * expected, expected]), rtol=1e-4, atol=0)
    torch.testing.assert_close(dense_state(new, "deep.2.weight"), dense_state(old, "deep.2.weight"))
    new.fit(data_of(WIDER, pd.concat([ROWS[:100]] * 15)))
    assert 0.7 < new.model.first_order.weight[0].item() / (15 * 0.003) < 1.15


def test_an_added_number_is_standardized_from_its_first_batch(tmp_path):
    trained(tmp_path, DEEPFM, features())
    model = warmed(tmp_path, DEEPFM, WIDER).fit(data_of(WIDER, ROWS[:100])).model
    age = model.eval().embed(next(iter(data_of(WIDER).batches(100))))[1][:, 0]
    assert (age.mean().item(), age.std().item()) == pytest.approx((0, 1), abs=0.02)


def test_the_state_of_an_optimizer_of_the_users_own_goes_by_name(tmp_path, caplog):
    def own(model, order):
        groups = [{"params": [each]} for each in mt.dense_parameters(model)[::order]]
        return [torch.optim.Adagrad(groups), mt.optim.Adagrad(mt.sparse_parameters(model))]

    old, new = DEEPFM(features()), DEEPFM(WIDER)
    trainer_of(old, optimizer=(before := own(old, -1))).fit(data_of(features(), ROWS[:200])).save(tmp_path)
    trainer_of(new, optimizer=(after := own(new, 1)), warm_start=tmp_path)
    kept = after[0].state[new.deep[0].weight]["sum"][:, [*range(4, 12), 13]]
    assert kept.any() and kept.equal(before[0].state[old.deep[0].weight]["sum"])
    assert "is reset" not in caplog.text and "from scratch" not in caplog.text
    warmed(tmp_path, DEEPFM, WIDER)
    assert "The dense optimizer is not that of the old run" in caplog.text


def test_a_feature_that_means_something_else_begins_afresh_and_the_log_says_so(tmp_path, caplog):
    def given(boundary, column, more):
        band = Buckets("band", "age", boundaries=[boundary])
        return features(ids=["user", "city", Id("place", column), band, Cross("x", ["user", "band"]), more])

    old = trained(tmp_path, DEEPFM, given(500, "city", "seen"))
    build = partial(DEEPFM, table={"per_feature": {"city": {"dim": 2}}})
    with caplog.at_level(logging.INFO, "monolith_torch"):
        new = warmed(tmp_path, build, given(450, "seen", "item"))
    assert caplog.messages[-2:] == [
        f"Warm start from {tmp_path} at step 6: kept user, price, click; added item; dropped seen.",
        "These have a different definition or table than in the old run, and start from scratch: "
        "band, city, place, x.",
    ]
    assert [name for name in new.model.tables if len(new.model.tables[name])] == ["user"]
    assert_same_outputs(new, old, ROWS[-50:].assign(city=None, age=None, seen=None))


def lookup(values, keys=range(4)):
    value = Vector("of", size=2) if np.ndim(values) == 2 else Number("of")
    return {
        "numbers": [Lookup("x", key="item", value=value).filled({"item": list(keys), "of": list(values)})]
    }


VECTORS = np.arange(8.0).reshape(4, 2)


@pytest.mark.parametrize(
    ("before", "after", "is_redefined"),
    [
        ({"ids": ["x"]}, {"ids": [mt.features.Sequence("x", length=3)]}, False),
        ({"ids": ["x"]}, {"numbers": ["x"]}, True),
        ({"numbers": ["x"]}, {"numbers": [Number("x", transform="log1p")]}, True),
        ({"labels": ["x"]}, {"labels": [Label("x", weight=2)]}, False),
        ({"labels": [Label("x", at_least=3)]}, {"labels": [Label("x", at_least=4)]}, True),
        (lookup([1.0, 2, 3, 4]), lookup([5.0, 6, 7, 8]), False),
        (lookup(VECTORS), lookup(np.vstack([VECTORS[1:], [[9, 9]]]), range(1, 5)), False),
        (lookup(VECTORS), lookup(-VECTORS), True),
    ],
)
def test_what_counts_as_another_definition(before, after, is_redefined):
    assert redefined(features(**before), features(**after)) == ({"x"} if is_redefined else set())


def test_quantiles_that_are_yet_to_be_fitted_are_the_old_ones(tmp_path):
    given = features(ids=["user", QuantileBuckets("band", "age")])
    old = trained(tmp_path, DEEPFM, given)
    new = warmed(tmp_path, DEEPFM, wider := given.plus(ids=[QuantileBuckets("cost", "price")]))
    assert new.evaluate(data_of(wider, ROWS[600:])) == pytest.approx(old.evaluate(data_of(given, ROWS[600:])))
    new.fit(data_of(wider, ROWS[600:700].assign(age=1)))
    assert new.features.ids[1] == old.features.ids[1] and new.features.ids[2].boundaries


def test_it_begins_from_format_1():
    folder = Path(__file__).parents[1] / "saved/format_1"
    rows, old = pd.read_csv(folder / "rows.csv").assign(cost=3.5), mt.load(folder / "run")
    given = old.features.plus(ids=["item_id"], numbers=["cost"])
    new = trainer_of(type(old.model)(given, **old.model.arguments), warm_start=folder / "run")
    assert outputs(new, rows)["click"].sigmoid().flatten().numpy() == pytest.approx(
        old.predict(rows), abs=1e-6
    )
    assert dense_state(new, "deep.0.weight")["exp_avg_sq"].any()
    assert new.fit(data_of(given, rows)).metrics["tables"]["item_id"]["rows"]


def test_a_run_that_was_saved_from_a_loaded_model_can_be_trained_on(tmp_path):
    trained(tmp_path / "a", DEEPFM, features())
    trainer_of(mt.load(tmp_path / "a").model).save(tmp_path / "b")
    assert warmed(tmp_path / "b", DEEPFM, WIDER).fit(data_of(WIDER, ROWS[:100])).step == 1


def test_the_old_run_is_not_changed_and_a_resumed_one_does_not_need_it(tmp_path):
    def files():
        return {path: path.read_bytes() for path in old.rglob("*") if path.is_file()}

    old, start = tmp_path / "old", partial(warmed, tmp_path / "old", DEEPFM, WIDER, resume=True)
    trained(old, DEEPFM, features())
    before, data = files(), data_of(WIDER, ROWS[600:])
    whole = start(run_dir=tmp_path / "whole").fit(data, epochs=2)
    start(run_dir=tmp_path / "new").fit(data)
    with pytest.raises(mt.InputError, match="needs another run_dir"):
        start(run_dir=f"{old}/")
    with pytest.raises(mt.InputError, match="begin a new run from it: warm_start="):
        trainer_of(DEEPFM(WIDER), run_dir=old, resume=True)
    assert files() == before

    shutil.rmtree(old)
    assert_same_weights(start(run_dir=tmp_path / "new").fit(data, epochs=2).model, whole.model)
    with pytest.raises(mt.InputError, match="holds no saved model"):
        start(run_dir=tmp_path / "other")


def test_rows_that_earlier_runs_trained_on_are_not_scored(tmp_path, caplog):
    monday, tuesday, wednesday = (tmp_path / day for day in ("monday", "tuesday", "wednesday"))
    trainer_of(DEEPFM(features()), run_dir=monday).fit(data_of(features()).slices(3)[0])
    warmed(monday, DEEPFM, WIDER, run_dir=tuesday).fit(data_of(WIDER).slices(3)[1])
    given = WIDER.plus(ids=["seen"])
    warmed(tuesday, DEEPFM, given).save(wednesday)
    new = trainer_of(DEEPFM(given), run_dir=wednesday, resume=True)
    expected = new.evaluate(data_of(given).slices(3)[2])
    assert "trained on" not in caplog.text
    assert new.evaluate(data_of(given).shuffled(1)) == pytest.approx(expected)
    assert "has trained on 800 of these rows" in caplog.text

    narrow = features(ids=["user"])
    warmed(monday, DEEPFM, narrow).evaluate(data_of(narrow, ROWS[["user", "price", "click"]]))
    assert f"unknown whether {monday} trained on the rows" in caplog.text
