"""Recall and NDCG, against scikit-learn on a dense matrix of the model's scores."""

import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import ndcg_score

import monolith_torch as mt
from monolith_torch.tasks import evaluation
from tests.retrieval.runs import data_of, purchases, trainer_of, two_tower


def expected(scores, test, seen, k):
    """`scores` is a frame of users by items."""

    def matrix(log):
        return pd.crosstab(log.user, log["item"]).reindex_like(scores).fillna(0).to_numpy() > 0

    are_seen = matrix(seen) if len(seen) else np.zeros(scores.shape, bool)
    truth, masked = matrix(test) & ~are_seen, np.where(are_seen, -1e9, scores)
    truth, masked = truth[truth.any(axis=1)], masked[truth.any(axis=1)]
    hits = np.take_along_axis(truth, np.argsort(-masked, axis=1)[:, :k], axis=1).sum(axis=1)
    return {f"recall@{k}": np.mean(hits / truth.sum(axis=1)), f"ndcg@{k}": ndcg_score(truth, masked, k=k)}


@pytest.mark.parametrize("exclude_seen", [True, False])
def test_they_are_those_of_scikit_learn(exclude_seen, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "_SCORING_ROWS", 50)  # a user's rows then come in several batches
    train, test = purchases(1500), purchases(900, seed=1)
    test.loc[:30, "item"] = "never seen"
    data = data_of(train)
    trainer = trainer_of(two_tower(data), metrics=["recall@3", "ndcg@3"], exclude_seen=exclude_seen).fit(data)
    trainer.save(tmp_path)
    run, items = mt.load(tmp_path), sorted(set(train["item"]))
    scores = pd.DataFrame([run.predict({"user": user, "item": items}) for user in range(100)], columns=items)
    ties = mt.features.to_ids(items).ids / 2**65  # go to the lower id
    popular = 0 * scores + train["item"].value_counts()[items].to_numpy() - ties
    seen, figures = train if exclude_seen else train[:0], {}
    for k in (3, 10):
        for prefix, own in (("", scores), ("popular_", popular)):
            own = own.assign(**{"never seen": -1e8})
            figures |= {prefix + name: value for name, value in expected(own, test, seen, k).items()}
    assert trainer.evaluate(data_of(test)) == pytest.approx(figures, abs=1e-6)
    found = run.evaluate(data_of(test), metrics=["recall@3", "ndcg@3"], seen=[data] * exclude_seen)
    assert found == pytest.approx(figures, abs=1e-6)
    assert figures["recall@10"] > 1.3 * figures["popular_recall@10"]


def test_a_segments_figures_are_those_of_its_rows(shop):
    log, run = purchases(500, seed=1), mt.load(shop)
    data, part = (mt.data.frame(rows, features=run.features) for rows in (log, log[log.aisle == "aisle 2"]))
    assert run.evaluate(data, by="aisle")["aisle 2"] == pytest.approx(
        {"examples": len(part), **run.evaluate(part)}
    )


def test_a_replay_follows_new_items_that_a_frozen_model_lacks():
    days = [purchases(2000, seed=day, start=2000 * day) for day in range(3)]
    for day in days[1:]:
        day.loc[::2, "item"] += "b"
    history, stream = data_of(pd.concat(days)).split_by_time(1 / 3)
    trainer = trainer_of(two_tower(history), exclude_seen=False).fit(history)
    figures = trainer.replay(stream, slices=8).metrics
    assert figures["recall@10"] > figures["frozen_recall@10"] + 0.03 > figures["popular_recall@10"]


def test_in_a_replay_both_models_leave_out_the_same_items():
    history, stream = data_of(purchases(1500, items=200)).split_by_time(0.5)
    model = two_tower(history)
    trainer = trainer_of(model).fit(history)
    frozen = trainer.evaluate(stream.slices(2)[1], seen=[history, stream.slices(2)[0]])
    last = trainer.replay(stream, slices=2).to_frame().iloc[1]
    assert last["frozen_recall@10"] == pytest.approx(frozen["recall@10"])


def test_a_resumed_trainer_asks_what_was_seen(shop, tmp_path):
    saved = mt.load(shop)
    trainer = trainer_of(saved.model, run_dir=shutil.copytree(shop, tmp_path / "run"), resume=True)
    test = mt.data.frame(purchases(300, seed=1), features=saved.features)
    with pytest.raises(mt.InputError, match="does not know which items each user has had"):
        trainer.evaluate(test)
    assert trainer.evaluate(test, seen=()) == mt.load(shop).evaluate(test)


def test_an_earlier_item_is_no_user():
    features = mt.Features([mt.features.Id("before", table="item"), "item"])
    assert mt.models.TwoTower(features).sides.user is None
