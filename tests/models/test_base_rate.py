"""Mean predictions against the rate of a rare label."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import monolith_torch as mt
from monolith_torch.models.base_rate import BaseRate
from tests.models.own import MODELS, Dot, Plain, Towers
from tests.training.runs import assert_same_weights, stopping_after


def clicks(rows, rates):
    random = np.random.default_rng(0)
    users, items = random.integers(rows // 10, size=rows), random.zipf(1.3, rows) % 2000
    lift = np.exp(0.5 * random.normal(size=rows)[users] + 0.5 * random.normal(size=2000)[items])
    labels = {f"y{n}": random.random(rows) < rate * lift / lift.mean() for n, rate in enumerate(rates)}
    frame = pd.DataFrame({"user": users, "item": items, "price": random.random(rows), **labels})
    data = mt.data.frame(frame, ids=["user", "item"], numbers=["price"], labels=list(labels))
    train, test = data.split_by_time(0.8)
    return train, test, frame[list(labels)][: len(train)].mean().to_numpy()


@torch.no_grad()
def mean_prediction(model, data):
    logits = torch.cat([model.eval()(batch) for batch in data.batches(8192)])
    return logits.sigmoid().view(len(data), -1).mean(dim=0).numpy()


def fitted(kind, data, **options):
    torch.manual_seed(0)
    return mt.Trainer(kind(data.features), progress=False, **options).fit(data)


@pytest.mark.parametrize("negative_rate", [1, 0.1])
@pytest.mark.parametrize("kind", [*MODELS, Dot, Plain])
def test_a_short_run_predicts_a_rare_labels_rate(kind, negative_rate):
    train, test, rate = clicks(30_000, [0.005])
    model = fitted(kind, train.sample_negatives(negative_rate)).model
    assert mean_prediction(model, test) == pytest.approx(rate, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*MODELS, Plain, Towers])
def test_a_long_run_predicts_the_rate_of_each_label(kind):
    train, test, rates = clicks(500_000, [0.05, 0.01, 0.005])
    assert mean_prediction(fitted(kind, train).model, test) == pytest.approx(rates, rel=0.05)


def test_each_tower_of_a_plain_module_starts_at_its_own_labels_rate():
    train, test, rates = clicks(10_000, [0.3, 0.01])
    assert mean_prediction(fitted(Towers, train).model, test) == pytest.approx(rates, rel=0.15)


def test_a_loop_of_ones_own_starts_from_the_rate_too():
    train, test, rate = clicks(30_000, [0.005])
    model = mt.models.DeepFM(train.features)
    optimizer = mt.optim.Combined(
        mt.optim.Adagrad(mt.sparse_parameters(model), lr=0.05), torch.optim.Adam(mt.dense_parameters(model))
    )
    for batch in train.batches(1024):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(batch), batch.labels).backward()
        optimizer.step()
    assert mean_prediction(model, test) == pytest.approx(rate, rel=0.15)


def test_the_rate_is_added_once_however_forward_is_reached():
    class Child(mt.models.DeepFM):
        def forward(self, batch):
            return super().forward(batch)

    train, test, _ = clicks(3000, [0.02])
    child, parent = fitted(Child, train).model.eval(), fitted(mt.models.DeepFM, train).model.eval()
    batch = next(iter(test.batches(100)))
    assert torch.equal(child.forward(batch), parent(batch))


def test_the_score_before_a_step_knows_nothing_of_its_label():
    def scores(label):
        data = mt.data.frame(pd.DataFrame({"id": [1, 2], "y": [0, label]}), ids=["id"], labels=["y"])
        train_step = mt.Trainer(mt.models.LogisticRegression(data.features))._state.train_step
        return [train_step.step(batch).item() for batch in data.batches(1)]

    assert scores(0) == scores(1)


def test_a_rate_that_really_moves_is_not_corrected_away():
    """The logits are the truth here, so the right offset is 0 throughout."""
    base_rate, generator = (
        BaseRate(mt.tasks.Tasks(mt.Features(["id"], labels=["click"]))),
        torch.Generator().manual_seed(0),
    )
    for rate in [0.02] * 100 + [0.04] * 20:
        labels = (torch.rand(1024, 1, generator=generator) < rate).float()
        batch = mt.Batch({}, torch.empty(1024, 0), labels, torch.ones(1024))
        base_rate(torch.full([1024, 1], rate).logit(), batch)
    assert abs(base_rate.offset.item()) < 0.06


def test_a_plain_module_resumes_exactly(tmp_path):
    train, _, _ = clicks(8000, [0.02])
    torch.manual_seed(0)
    model = Plain(train.features)
    assert mt.Trainer(model, run_dir=tmp_path, stop=stopping_after(model, 2)).fit(train).stopped
    assert_same_weights(fitted(Plain, train, run_dir=tmp_path, resume=True).model, fitted(Plain, train).model)
