"""Each kernel that stands in for PyTorch in a model computes what PyTorch does."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import monolith_torch as mt
from monolith_torch.features import Bag, Sequence, Statistic
from monolith_torch.models.fast import factorization, precision
from monolith_torch.models.layers import mlp
from monolith_torch.models.standardize import Standardize
from tests.models.test_models import shop
from tests.training.runs import trainer_of, weights_of

FEATURES = mt.Features(["user", "item", Bag("tags"), Sequence("seen", length=3)], ["price"], ["click", "buy"])
SINGLE = mt.Features(["user", "item"], labels=["click"])
COUNTED = FEATURES.plus(statistics=[Statistic("rate", key="item")])
RANDOM = {"init": "normal", "init_scale": 0.3}


@pytest.fixture
def fused_calls(monkeypatch):
    calls, kernel = [], factorization.kernels.forward
    monkeypatch.setattr(factorization.kernels, "forward", lambda *given: (calls.append(1), kernel(*given)))
    return calls


@pytest.fixture
def bfloat16_always(monkeypatch):
    monkeypatch.setattr(precision, "has_bfloat16", lambda: True)
    monkeypatch.setattr(precision, "_LARGE", 1)


def plain(model):
    """A hook is owed its call, so a model that has one takes the plain way."""
    (twin := copy.deepcopy(model)).tables.register_forward_hook(lambda *_: None)
    return twin


def gradients(model, batch):
    outputs = model(batch)
    outputs.backward(torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0)))
    return outputs, {name: parameter.grad for name, parameter in model.named_parameters()}


def trained(kind, features, rows=700, **arguments):
    torch.manual_seed(0)
    data = mt.data.frame(shop(rows), features=features)
    trainer_of(model := kind(features, **arguments)).fit(data.head(200))
    model.zero_grad()
    return model, next(data.batches(rows))


@pytest.mark.parametrize(
    ("kind", "features", "arguments"),
    [
        (mt.models.LogisticRegression, FEATURES, {}),
        (mt.models.LogisticRegression, SINGLE, {"table": {"min_count": 9}}),
        (mt.models.DeepFM, SINGLE, {"table": RANDOM}),
        (mt.models.DeepFM, FEATURES, {"dim": 3, "table": RANDOM | {"mode": "mean"}}),
        (mt.models.DeepFM, COUNTED, {"dim": 37, "hidden": [], "table": RANDOM}),
        (
            mt.models.DeepFM,
            FEATURES,
            {"dim": 32, "table": RANDOM | {"hashing": "qr", "buckets": 7, "mode": "sum"}},
        ),
    ],
)
def test_fused_terms_and_their_gradients_are_the_plain_ones(kind, features, arguments, fused_calls):
    model, batch = trained(kind, features, **arguments)
    twin, before = plain(model), len(fused_calls)
    torch.testing.assert_close(gradients(model, batch), gradients(twin, batch), rtol=1e-4, atol=2e-4)
    assert len(fused_calls) == before + 1


def test_a_fused_run_ends_as_a_plain_one():
    data = mt.data.frame(shop(1000), features=FEATURES)
    twin = plain(model := mt.models.DeepFM(FEATURES, dim=4, hidden=[8]))
    for each in (model, twin):
        trainer_of(each, optimizer={"rows": {"name": "sgd"}, "dense": {"name": "sgd", "lr": 0.1}}).fit(data)
    torch.testing.assert_close(weights_of(model), weights_of(twin), rtol=1e-4, atol=1e-5)


def test_threads_do_not_change_the_fused_result():
    model, batch = trained(mt.models.LogisticRegression, FEATURES, rows=3000)
    found, before = [], torch.get_num_threads()
    for threads, each in ((3, copy.deepcopy(model)), (before, model)):
        torch.set_num_threads(threads)
        found.append(gradients(each, batch))
    torch.testing.assert_close(*found, rtol=0, atol=0)


class Doubled(mt.models.DeepFM):
    def forward_dense(self, vectors, numbers, linear):
        return super().forward_dense(2 * vectors, numbers, linear)


class Blind(mt.models.DeepFM):
    def embed(self, batch):
        return super().embed(dataclasses.replace(batch, numbers=0 * batch.numbers))


def with_weights(model, batch):
    bags = batch.ids["tags"]
    batch.ids["tags"] = dataclasses.replace(bags, weights=torch.full(bags.ids.shape, 3.0))


@pytest.mark.parametrize(
    ("kind", "arguments", "change"),
    [
        (Doubled, {}, None),
        (Blind, {}, None),
        (mt.models.DeepFM, {"table": {"per_feature": {"user": {"dim": 5}}}}, None),
        (mt.models.DeepFM, {}, lambda model, _: setattr(model, "pair_scale", nn.Tanh())),
        (mt.models.DeepFM, {}, lambda model, _: model.first_order.register_forward_hook(lambda *a: -a[2])),
        (mt.models.DeepFM, {}, lambda _, batch: batch.numbers.requires_grad_()),
        (mt.models.DeepFM, {}, with_weights),
    ],
)
def test_what_a_user_changes_is_heeded(kind, arguments, change):
    model, batch = trained(kind, FEATURES, **arguments)
    if change:
        change(model, batch)
    expected = model.eval().forward_dense(**model.dense_inputs(batch)) + model.base_rate.offset
    torch.testing.assert_close(model(batch), expected, rtol=0, atol=0)


@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_on_the_rows_is_called(is_global):
    model, batch = trained(mt.models.DeepFM, SINGLE)
    called, rows = [], model.tables.rows
    register = nn.modules.module.register_module_forward_hook if is_global else rows.register_forward_hook
    with register(lambda module, *_: called.append(module)):
        model(batch)
    assert called.count(rows) == 1


def test_a_layer_may_change_the_perceptrons_input_in_place():
    model, batch = trained(mt.models.DeepFM, FEATURES)
    model.deep.insert(0, nn.ReLU(inplace=True))
    twin = plain(model)
    torch.testing.assert_close(gradients(model, batch), gradients(twin, batch))


def test_frozen_rows_get_no_gradient(fused_calls):
    model, batch = trained(mt.models.DeepFM, FEATURES)
    model.zero_grad()
    mt.sparse_parameters(model, segment="vector")[0].requires_grad_(False)
    model(batch).sum().backward()
    assert [each.grad is None for each in mt.sparse_parameters(model)] == [True, False] and fused_calls


def test_bfloat16_is_close_and_only_in_a_trainers_step(bfloat16_always):
    model, batch = trained(mt.models.DeepFM, FEATURES, table=RANDOM)
    model.zero_grad()
    kinds = []
    model.deep[0].register_forward_hook(lambda *given: kinds.append(given[2].dtype))
    exact, twin = gradients(copy.deepcopy(model), batch), plain(model)
    with precision.allowing_bfloat16(True):
        fused, unfused = gradients(model, batch), gradients(twin, batch)
    assert kinds == [torch.float32, torch.bfloat16, torch.bfloat16]
    for other, tolerance in ((exact, 0.1), (unfused, 0.01)):
        assert (fused[0] - other[0]).abs().max() < 0.02
        assert all((own - other[1][name]).norm() < tolerance * own.norm() for name, own in fused[1].items())


@pytest.mark.parametrize("mixed", [True, False])
def test_a_trainer_scores_in_float32_and_trains_as_it_is_told(mixed, bfloat16_always):
    data, model, kinds = mt.data.frame(shop(200), features=SINGLE), mt.models.DCNv2(SINGLE), set()
    model.deep[0].register_forward_hook(lambda layer, _, output: kinds.add((layer.training, output.dtype)))
    trainer_of(model, mixed_precision=mixed).fit(data).evaluate(data)
    assert kinds == {(True, torch.bfloat16 if mixed else torch.float32), (False, torch.float32)}


class Recomputing(mt.models.DeepFM):
    def forward_dense(self, vectors, numbers, linear):
        return checkpoint(super().forward_dense, vectors, numbers, linear, use_reentrant=False)


def test_layers_that_are_recomputed_for_their_gradient_keep_their_precision(bfloat16_always):
    data, models = mt.data.frame(shop(200), features=SINGLE), []
    for kind in (mt.models.DeepFM, Recomputing):
        torch.manual_seed(0)
        trainer_of(model := plain(kind(SINGLE))).fit(data)
        models.append(model)
    torch.testing.assert_close(*map(weights_of, models))


def test_a_part_of_a_perceptron_still_runs(bfloat16_always):
    with precision.allowing_bfloat16(True):
        assert mlp(4, [8, 3], 1)[:2](torch.ones(5, 4)).dtype == torch.float32


def test_the_standardizing_kernel_follows_the_plain_one():
    random = np.random.default_rng(0)
    numbers = random.lognormal(size=(9000, 19)) * 10.0 ** random.integers(-4, 9, 19)
    numbers[random.random(numbers.shape) < np.linspace(0, 1, 19)] = 0
    numbers[:, 1], numbers[::101, 2], numbers[:, 3] = 7, -1e30, -numbers[:, 3]
    fused, exact = Standardize(19), Standardize(19).double()
    for part in torch.from_numpy(numbers).float().split([1, 40, 959, 8000]):
        torch.testing.assert_close(fused(part), exact(part.double()).float(), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(fused.state_dict(), exact.float().state_dict(), rtol=1e-4, atol=1e-6)
