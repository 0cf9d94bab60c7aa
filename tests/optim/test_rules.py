import copy
import inspect

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import monolith_torch as mt
from tests.nn.twins import RAW, assert_same_state, loss_of, numbers, step, trained

DIM = 19  # a full vector and a tail


def gradients(seed):
    """Some distinct row numbers, and a gradient for each."""
    rows = numbers(12, seed=seed).unique()
    return rows, torch.randn(len(rows), DIM, generator=torch.Generator().manual_seed(seed))


def rows_after_training(kind, **options):
    table = mt.DynamicEmbedding(DIM, seed=0)
    optimizer = kind(table.parameters(), **options)
    for rows, gradient in map(gradients, range(8)):
        step(optimizer, (table(RAW[rows]) * gradient).sum())
    return table(RAW).detach()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"lr": 0.1, "weight_decay": 0.3, "maximize": True}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.2}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        ("Adagrad", {}),
        ("Adagrad", {"lr": 0.1, "weight_decay": 0.3, "initial_accumulator_value": 0.5, "eps": 0.1}),
        ("Adam", {}),
        ("Adam", {"lr": 0.1, "betas": (0.5, 0.6), "amsgrad": True, "maximize": True}),
        ("Adam", {"lr": 0.1, "weight_decay": 0.3, "eps": 0.1}),
        ("Adam", {"lr": 0.1, "weight_decay": 0.3, "decoupled_weight_decay": True}),
    ],
    ids=str,
)
def test_each_row_follows_torchs_optimizer_over_the_steps_that_use_it(name, options):
    weights = [row.clone().requires_grad_() for row in mt.DynamicEmbedding(DIM, seed=0).init_rows(RAW)]
    theirs = {"lr": inspect.signature(getattr(mt.optim, name)).parameters["lr"].default} | options
    kind = "AdamW" if theirs.pop("decoupled_weight_decay", False) else name
    optimizer = getattr(torch.optim, kind)(weights, **theirs)
    for rows, gradient in map(gradients, range(8)):
        step(optimizer, (torch.stack([weights[row] for row in rows]) * gradient).sum())
    assert_close(rows_after_training(getattr(mt.optim, name), **options), torch.stack(weights))


def test_row_wise_adagrad():
    weights, sums = mt.DynamicEmbedding(DIM, seed=0).init_rows(RAW), torch.full((len(RAW), 1), 0.2)
    for count, (rows, gradient) in enumerate(map(gradients, range(8))):
        sums[rows] += gradient.square().mean(dim=1, keepdim=True)
        weights[rows] -= 0.1 / (1 + 0.5 * count) * gradient / (sums[rows].sqrt() + 0.01)
    options = {"lr": 0.1, "lr_decay": 0.5, "initial_accumulator_value": 0.2, "eps": 0.01}
    assert_close(rows_after_training(mt.optim.RowWiseAdagrad, **options), weights)


def test_ftrl_follows_algorithm_1_of_its_paper():
    alpha, beta, l1, l2 = 0.3, 0.5, 0.8, 0.2
    w = mt.DynamicEmbedding(DIM, seed=0).init_rows(RAW).double()
    z, n = -w * (beta / alpha + l2), torch.zeros_like(w)  # the paper starts from weights of zero
    for i, g in map(gradients, range(8)):
        z[i] += g - ((n[i] + g**2).sqrt() - n[i].sqrt()) / alpha * w[i]
        n[i] += g**2
        w[i] = torch.where(
            z[i].abs() <= l1, 0, -(z[i] - z[i].sign() * l1) / ((beta + n[i].sqrt()) / alpha + l2)
        )
    rows = rows_after_training(mt.optim.FTRL, lr=alpha, beta=beta, l1=l1, l2=l2)
    assert_close(rows, w.float())
    assert 0.1 < (rows == 0).float().mean() < 0.9


def ftrl_steps(table, **options):
    optimizer = mt.optim.FTRL(table.parameters(), **options)
    for _ in range(3):
        step(optimizer, loss_of(table(RAW)))
    return table


def assigned(table):
    table.assign(RAW, torch.linspace(-3, 3, len(RAW) * DIM).view(-1, DIM).round())
    return table


def loaded(table):
    table.load_state_dict(trained(mt.DynamicEmbedding(DIM, seed=0)).state_dict())
    return table


@pytest.mark.parametrize("options", [{}, {"beta": 1.0, "l1": 0.5, "l2": 0.3}], ids=str)
@pytest.mark.parametrize(
    "history",
    [
        assigned,
        trained,
        loaded,
        pytest.param(lambda table: assigned(ftrl_steps(table)), id="assigned after FTRL"),
        pytest.param(lambda table: trained(ftrl_steps(table)), id="trained after FTRL"),
        pytest.param(lambda table: ftrl_steps(table, lr=2, beta=0.1), id="FTRL with other settings"),
    ],
)
def test_ftrl_goes_on_from_the_weights_that_it_finds(history, options):
    table = history(mt.DynamicEmbedding(DIM, seed=0))
    before = table(RAW).detach()
    step(mt.optim.FTRL(table.parameters(), **options), table(RAW).sum() * 1e-6)
    assert before.abs().mean() > 0.05
    assert_close(table(RAW), before, atol=2e-5, rtol=0)


def test_ftrl_keeps_first_values():
    table = mt.DynamicEmbedding(DIM, init_scale=1)
    step(mt.optim.FTRL(table.parameters()), table(RAW).sum() * 1e-6)
    assert_close(table(RAW), table.init_rows(RAW), atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam"])
def test_arguments_and_defaults_are_torchs_but_for_the_rate(name):
    ours, theirs = (
        inspect.signature(getattr(package, name)).parameters for package in (mt.optim, torch.optim)
    )
    shared = [(key, value.default) for key, value in theirs.items() if key in ours]
    assert [(key, value.default) for key, value in ours.items() if key in theirs][2:] == shared[2:]
    assert list(ours)[:2] == list(theirs)[:2] == ["params", "lr"]
    assert ours.keys() - theirs.keys() <= {"decoupled_weight_decay"}  # which torch 2.6 lacks
    assert theirs.keys() - ours.keys() <= {"foreach", "fused", "differentiable", "capturable"}


@pytest.mark.parametrize("options", [{"lr": -1}, {"lr": np.nan}, {"betas": (0.9, 1)}, {"eps": -1}])
def test_settings_out_of_range_are_refused(options):
    with pytest.raises(mt.InputError, match=next(iter(options))):
        mt.optim.Adam(mt.DynamicEmbedding(2).parameters(), **options)


def test_a_row_optimizer_refuses_dense_parameters():
    with pytest.raises(mt.InputError, match="sparse_parameters"):
        mt.optim.SGD(torch.nn.Linear(2, 2).parameters())


def test_another_kind_of_optimizer_starts_afresh_and_says_so(caplog):
    table, fresh = trained(mt.DynamicEmbedding(DIM, seed=0)), mt.DynamicEmbedding(DIM, seed=0)
    fresh.assign(RAW, table(RAW))
    for each in (table, fresh):
        step(mt.optim.Adam(each.parameters(), lr=0.1), loss_of(each(RAW)))
    assert torch.equal(table(RAW), fresh(RAW))
    assert caplog.text.count("state is reset") == 1


def test_a_step_after_zeroing_in_place_does_not_use_the_old_ids():
    table = mt.DynamicEmbedding(2)
    step(optimizer := mt.optim.Adam(table.parameters()), table(RAW).sum())
    before = table.state_dict()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert_same_state(table, before)


def test_a_combined_optimizer_resumes_from_its_state_dict():
    def build():
        torch.manual_seed(0)
        model = torch.nn.Sequential(mt.DynamicEmbedding(3), torch.nn.Linear(3, 1))
        sparse = mt.optim.Adagrad(mt.sparse_parameters(model), lr=0.1, lr_decay=0.5)
        return model, mt.optim.Combined(sparse, torch.optim.Adam(mt.dense_parameters(model)))

    (model, optimizer), (resumed, its_optimizer) = build(), build()
    step(optimizer, loss_of(model(RAW)))
    resumed.load_state_dict(model.state_dict())
    its_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for group in its_optimizer.param_groups + [g for each in optimizer.optimizers for g in each.param_groups]:
        group["lr"] *= 2
    step(optimizer, loss_of(model(RAW)))
    step(its_optimizer, loss_of(resumed(RAW)))
    assert_same_state(resumed, model.state_dict())
