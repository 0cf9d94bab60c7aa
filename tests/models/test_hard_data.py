"""Default models on data that is wide, has long sequences, or has wrong numbers."""

import numpy as np
import pandas as pd
import pytest
import torch

import monolith_torch as mt
from monolith_torch.features import Sequence


def two_that_matter(rows, columns=2):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {f"c{n}": random.integers(100 if n < 2 else 1000, size=rows) for n in range(columns)}
    )
    logits = 0.6 * (random.normal(size=100)[frame.c0] + random.normal(size=100)[frame.c1])
    return frame.assign(y=random.random(rows) < 1 / (1 + np.exp(-logits)))


def scores(kind, frame, ids, **more):
    train, test = mt.data.frame(frame, ids=ids, labels=["y"], **more).split_by_time(0.8)
    torch.manual_seed(0)
    return mt.Trainer(kind(train.features), progress=False).fit(train).evaluate(test)


@pytest.mark.parametrize("columns", [5, 40, *(pytest.param(n, marks=pytest.mark.slow) for n in (150, 500))])
def test_many_columns_of_noise_spoil_no_model_with_first_order_weights(columns):
    frame = two_that_matter(30_000, columns)
    dcn, deepfm, wide_deep, linear = (
        scores(kind, frame, list(frame)[:-1])["logloss"]
        for kind in (mt.models.DCNv2, mt.models.DeepFM, mt.models.WideAndDeep, mt.models.LogisticRegression)
    )
    assert max(deepfm, wide_deep) < dcn + 0.03
    assert linear < np.log(2)


@pytest.mark.slow
def test_a_long_sequence_does_not_drown_the_other_features():
    frame = two_that_matter(40_000)
    frame["seen"] = list(np.random.default_rng(1).integers(3000, size=(len(frame), 50)))
    without = scores(mt.models.DeepFM, frame, ["c0", "c1"])["auc"]
    assert scores(mt.models.DeepFM, frame, ["c0", "c1", Sequence("seen")])["auc"] > without - 0.01


def test_a_burst_of_absurd_prices_is_forgotten():
    frame, random = two_that_matter(126_000), np.random.default_rng(1)
    frame["price"] = random.lognormal(3 - frame.y, 1)
    clean = scores(mt.models.DeepFM, frame, ["c0", "c1"], numbers=["price"])["auc"]
    frame.loc[:999, "price"] = 1e30
    assert scores(mt.models.DeepFM, frame, ["c0", "c1"], numbers=["price"])["auc"] > clean - 0.005
