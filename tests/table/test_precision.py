"""Narrow weights against torch's types, and their stochastic rounding."""

import copy

import numpy as np
import pytest
import torch

import monolith_torch as mt
from monolith_torch.table.memory.precision import FLOAT32, INT8, PRECISIONS

NARROW = pytest.mark.parametrize("precision", ["float16", "bfloat16"])


def every_value(precision):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(getattr(torch, precision)).float()
    return values[values.isfinite()]


def step(table, optimizer, ids, gradient):
    (table(ids) * gradient).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@NARROW
def test_every_value_reads_back_and_survives_a_step_of_zero(precision):
    values, table = every_value(precision), mt.DynamicEmbedding(19, precision=precision)
    values = torch.cat([values, values[: -len(values) % 19]]).view(-1, 19)
    table.assign(ids := torch.arange(len(values)), values)
    assert table.read(ids).equal(values)
    table(ids).backward(torch.zeros_like(values))
    mt.optim.SGD(table.parameters()).step()
    assert table.read(ids).equal(values)


@NARROW
def test_assigned_and_first_values_round_as_in_torch(precision):
    exact = every_value(precision).unique()
    exact = exact[(exact.abs() < 6e4) & (exact.abs() > 1e-30)]
    values = torch.cat([exact[:-1] + share * exact.diff() for share in (0.25, 0.5, 0.75)])[:, None]
    assigned, admitted = (mt.DynamicEmbedding(1, precision=precision) for _ in range(2))
    assigned.assign(ids := torch.arange(len(values)), values)
    admitted.init_rows = lambda ids: values[ids]
    step(admitted, mt.optim.SGD(admitted.parameters()), ids, 0)
    assert assigned.read(ids).equal(values.to(getattr(torch, precision)).float())
    assert admitted.read(ids).equal(assigned.read(ids))


@NARROW
@pytest.mark.parametrize("start", [1.0, -0.0625, 2.0**-20])
def test_steps_far_below_the_spacing_add_up(precision, start):
    """Rounding to the nearest would leave every weight where it began."""
    table, ids = (
        mt.DynamicEmbedding(17, precision=precision, init="constant", init_scale=start),
        torch.arange(2000),
    )
    first = torch.tensor(start, dtype=getattr(torch, precision))
    spacing = (first.nextafter(2 * first).float() - start).item()
    optimizer = mt.optim.SGD(table.parameters(), lr=1)
    for _ in range(20):
        step(table, optimizer, ids, -spacing / 16)
    moved = (table.read(ids).double() - start) / spacing
    assert moved.mean().item() == pytest.approx(20 / 16, rel=0.02)
    # Those of a binomial: steps, rows and columns draw their chances apart.
    assert moved.var().item() == pytest.approx(20 * 15 / 16**2, rel=0.05)
    assert (moved.T.corrcoef() - torch.eye(17)).abs().max() < 0.1


@pytest.mark.parametrize(
    "rule",
    [
        "SGD",
        "Adagrad",
        *(pytest.param(rule, marks=pytest.mark.slow) for rule in ("RowWiseAdagrad", "Adam", "FTRL")),
    ],
)
def test_float16_follows_float32_under_every_rule_beside_it_in_one_call(rule):
    segments = [mt.Segment("linear", 1), mt.Segment("vector", 18, init_scale=0.1)]
    configs = [mt.TableConfig(name, segments=segments, precision=name) for name in ("float32", "float16")]
    tables, ids = mt.DynamicEmbeddingCollection(configs), torch.arange(50)
    for name in tables:
        tables[name].assign(ids, tables.init_rows("float16", ids).half())
    optimizer = getattr(mt.optim, rule)(tables.parameters(), lr=0.02)
    before = tables["float32"].read(ids)
    for gradient in torch.randn(5, 50, 1, 19, generator=torch.Generator().manual_seed(0)):
        (tables(dict.fromkeys(tables, ids)).stack() * gradient).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    exact, narrow = (tables[name].read(ids) for name in tables)
    assert (exact - narrow).abs().max() < 2e-3 < 0.02 < (exact - before).abs().max()
    assert narrow.equal(narrow.half().float())


@NARROW
def test_it_repeats_and_resumes_exactly_in_any_order_of_ids(precision):
    whole, ids = mt.DynamicEmbedding(5, precision=precision, seed=1), torch.arange(300)
    shuffled, resumed = copy.deepcopy(whole), mt.DynamicEmbedding(5, precision=precision)
    for turn in range(6):
        if turn == 3:
            resumed.load_state_dict(whole.state_dict())
        for table, own in [(whole, ids), (shuffled, ids.flip(0)), (resumed, ids)]:
            step(table, mt.optim.Adagrad(table.parameters()), own, own[:, None].sin())
    assert whole.read(ids).equal(shuffled.read(ids)) and whole.read(ids).equal(resumed.read(ids))
    assert whole.state_dict()["rows.table.weights"].dtype == getattr(torch, precision)


def test_float16_refuses_what_it_cannot_hold_and_stops_at_its_end():
    table = mt.DynamicEmbedding(2, precision="float16")
    with pytest.raises(mt.InputError, match=r"beyond 65,504.*bfloat16"):
        table.assign([1], [[1.0, 1e5]])
    assert len(table) == 0
    step(table, mt.optim.SGD(table.parameters()), torch.tensor([1]), torch.tensor([1e30, -1e5]))
    assert table.read([1]).tolist() == [[-65504, 65504]]


def test_int8_is_within_half_a_level_of_each_row():
    rows = np.random.default_rng(0).normal(size=(40, 17)) * np.logspace(-30, 30, 40)[:, None]
    rows = rows.astype(np.float32)
    rows[3] = 0
    sent = INT8.convert(rows)
    assert sent.shape == (40, 21)
    assert (np.abs(FLOAT32.convert(sent) - rows) <= np.abs(rows).max(axis=1, keepdims=True) / 253).all()
    rows[0, 0] = np.nan
    assert [name for name, each in PRECISIONS.items() if each.holds(rows)] == ["float32", "bfloat16"]
