"""The shortcuts in the models, against the sums that they stand for."""

from itertools import combinations

import pandas as pd
import pytest
import torch

import monolith_torch as mt
from monolith_torch.features import Cross
from tests.training.runs import trainer_of


def test_deepfm_adds_the_dot_product_of_every_pair():
    features = mt.Features(ids=["a", "b", "c"], labels=["y"])
    model = mt.models.DeepFM(features, dim=4, table={"init_scale": 1.0})
    torch.nn.init.zeros_(model.deep[-1].weight)
    raw = features.tabulate({"a": [1, 2], "b": [3, 4], "c": [5, 6]})
    batch = mt.Batch.from_arrow(features, features.encode(raw, labelled=False))
    vectors = model.embed(batch)[0].stack("vector").unbind(1)
    pairs = sum((one * other).sum(dim=1, keepdim=True) for one, other in combinations(vectors, 2))
    assert pairs.abs().min() > 0.01
    torch.testing.assert_close(model(batch), pairs + model.deep[-1].bias)


@pytest.mark.parametrize(("crosses", "auc"), [([], 0.5), ([Cross("both", ["a", "b"])], 1.0)])
def test_logistic_regression_learns_exclusive_or_only_from_a_cross(crosses, auc):
    rows = pd.DataFrame({"a": [0, 0, 1, 1] * 200, "b": [0, 1, 0, 1] * 200, "y": [0, 1, 1, 0] * 200})
    data = mt.data.frame(rows, ids=["a", "b", *crosses], labels=["y"])
    trainer = trainer_of(mt.models.LogisticRegression(data.features)).fit(data)
    assert trainer.evaluate(data)["auc"] == auc
