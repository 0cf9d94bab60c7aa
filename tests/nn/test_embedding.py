import numpy as np
import pytest
import torch
from torch.testing import assert_close

import monolith_torch as mt
from tests.nn.twins import RAW, assert_same_rows, loss_of, numbers, step, trained, twin_of

OFFSETS = torch.tensor([0, 0, 3, 4, 4, 25])


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
@pytest.mark.parametrize("dim", [1, 7, 16, 33, 64])
def test_training_matches_torch_with_repeats_two_lookups_and_accumulation(name, dim):
    dynamic = mt.DynamicEmbedding(dim, init_scale=0.3)
    twin = twin_of(dynamic)
    for module, package, raw in ((dynamic, mt.optim, RAW), (twin, torch.optim, torch.arange(len(RAW)))):
        optimizer = getattr(package, name)(module.parameters(), lr=0.1)
        for seed in range(12):
            left, right = module(raw[numbers(3, 4, seed=seed)]), module(raw[numbers(4, seed=99 - seed)])
            loss_of(left * right + left).backward()
            if seed % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
    assert_same_rows(dynamic, twin)


@pytest.mark.parametrize("padding", [None, 1])
@pytest.mark.parametrize("layout", ["offsets", "last offset", "matrix"])
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
def test_bags_match_torch(mode, layout, padding):
    options = {"mode": mode.replace("weighted", "sum"), "include_last_offset": layout == "last offset"}
    dynamic = mt.DynamicEmbeddingBag(19, padding_idx=padding and int(RAW[padding]), init_scale=0.3, **options)
    twin, results = twin_of(dynamic, torch.nn.EmbeddingBag, padding_idx=padding, **options), []
    ids = numbers(25).index_fill(0, torch.tensor([3, 7]), 1)
    ids, offsets = (ids.view(5, 5), None) if layout == "matrix" else (ids, OFFSETS)
    for module, package, given in ((dynamic, mt.optim, RAW[ids]), (twin, torch.optim, ids)):
        optimizer = package.SGD(module.parameters(), lr=0.1)
        weights = torch.linspace(-1, 2, 25).view(ids.shape).requires_grad_() if mode == "weighted" else None
        for _ in range(3):
            step(optimizer, loss_of(vectors := module(given, offsets, weights)))
        results.append((vectors, None if weights is None else weights.grad))
    assert_close(*results)
    assert (-1 in dynamic) == (padding is None)


def test_padding_in_a_sequence_reads_as_zeros_and_gets_no_row():
    table = trained(mt.DynamicEmbedding(3, padding_idx=0), torch.tensor([[5, 6, 0], [7, 0, 0]]))
    vectors, found = table.lookup(torch.tensor([[5, 0], [0, 7]]))
    assert vectors.any(dim=-1).tolist() == found.tolist() == [[True, False], [False, True]]
    assert table.ids().tolist() == [5, 6, 7]


@pytest.mark.parametrize(
    "spell",
    [
        lambda ids: ids.int(),
        lambda ids: ids.to(torch.uint64),
        lambda ids: ids.to(torch.uint8),
        lambda ids: ids.T.contiguous().T,
        lambda ids: ids.repeat_interleave(2, dim=1)[:, ::2],
        lambda ids: ids.numpy(),
        lambda ids: np.broadcast_to(ids.numpy().astype(">i8"), ids.shape),
        lambda ids: ids.tolist(),
    ],
)
def test_an_id_is_the_same_however_it_arrives(spell):
    table, ids = mt.DynamicEmbedding(3), torch.arange(6).view(2, 3)
    assert torch.equal(table(spell(ids)), table.init_rows(ids).view(2, 3, 3))


def test_unsigned_ids_are_their_bit_patterns():
    table = trained(mt.DynamicEmbedding(3), RAW.view(torch.uint64))
    assert torch.equal(table.ids(), RAW.sort().values)
    assert 2**64 - 1 in table


@pytest.mark.parametrize("shape", [(), (0,), (0, 4), (4, 0), (2, 3, 4)])
def test_any_shape_trains(shape):
    table, ids = mt.DynamicEmbedding(5), torch.full(shape, 7)
    assert trained(table, ids)(ids).shape == (*shape, 5)
    assert table.lookup(ids)[1].shape == shape
    assert len(table) == min(ids.numel(), 1)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("bags", [0, 3])
def test_empty_bags_read_as_zeros(mode, bags):
    table, none = mt.DynamicEmbeddingBag(5, mode), torch.empty(0, dtype=torch.int64)
    for vectors in (table(none, torch.zeros(bags, dtype=torch.int64)), table(none.view(bags, 0))):
        assert torch.equal(vectors, torch.zeros(bags, 5))
        step(mt.optim.SGD(table.parameters()), vectors.sum())
    assert len(table) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([torch.ones(2, 2)], "must be integers"),
        ([torch.ones(2, 2, dtype=torch.bool)], "must be integers"),
        ([RAW], "offsets"),
        ([RAW, torch.tensor([1, 2])], "from 0"),
        ([RAW, torch.tensor([0, 5, 2])], "must not decrease"),
        ([RAW, torch.tensor([0, 99])], "must not decrease"),
        ([RAW, torch.tensor([[0]])], "offsets"),
        ([RAW, torch.tensor([0]), torch.ones(3)], "per_sample_weights has shape"),
    ],
)
@pytest.mark.parametrize("options", [{"mode": "sum"}, {"mode": "sum", "padding_idx": 0}, {"mode": "max"}])
def test_bad_bags_are_refused(arguments, message, options):
    with pytest.raises(mt.InputError, match=message):
        mt.DynamicEmbeddingBag(3, **options)(*arguments)


def test_an_id_without_a_row_reads_as_zeros_in_eval_and_behind_a_filter():
    assert mt.DynamicEmbedding(3)(RAW).all()
    assert not mt.DynamicEmbedding(3).eval()(RAW).any()
    assert not mt.DynamicEmbedding(3, min_count=2)(RAW).any()
    assert not mt.DynamicEmbedding(3, admit_probability=0.9)(RAW).any()


def test_occurrences_count_across_lookups_and_once_across_backward_passes():
    table = mt.DynamicEmbedding(3, min_count=3)
    loss = table([1, 1, 2]).sum() + table([1, 2]).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    optimizer = mt.optim.SGD(table.parameters(), lr=1)
    optimizer.step()
    assert_close(table([1]), table.init_rows([1]) - 6)
    optimizer.step()
    assert table.ids().tolist() == [1]


def test_editing_a_table():
    table = mt.DynamicEmbedding(2, min_count=9, max_rows=3)
    assert table
    table.assign([196, -1], [[1, 2], [3, 4]])
    vectors, found = table.lookup([-1, 5])
    assert (vectors.tolist(), found.tolist()) == ([[3, 4], [0, 0]], [True, False])
    table.assign([1, 2], torch.ones(2, 2))
    assert (table.ids().tolist(), table.remove([1, 1, 77]), len(table)) == ([1, 2, 196], 1, 2)
    assert table.stats().keys() == {"rows", "bytes", "load", "admitted", "refused", "expired", "evicted"}
    assert "rows=2" in repr(table)
    for vectors in ([[1.0]], [[1.0, float("nan")]]):
        with pytest.raises(mt.InputError):
            table.assign([8], vectors)


def test_expiry_follows_the_models_clock():
    model = torch.nn.Sequential(table := mt.DynamicEmbedding(2, expire_after="30d"))
    with pytest.warns(UserWarning, match="set_clock"):
        table.expire()
    for day in (0, 20, 40):
        mt.set_clock(model, 86_400 * day)
        trained(model, [day])
    assert (table.expire(), table.ids().tolist()) == (1, [20, 40])
    with pytest.raises(mt.InputError, match="unix seconds"):
        mt.set_clock(model, float("nan"))


class Counting(mt.DynamicEmbedding):
    def init_rows(self, ids):
        return ids[:, None].expand(-1, self.dim)


@pytest.mark.parametrize("min_count", [1, 2])
def test_init_rows_decides_first_values(min_count):
    table = Counting(2, min_count=min_count)
    assert table([3]).tolist() == [[3, 3] if min_count == 1 else [0, 0]]
    step(mt.optim.SGD(table.parameters(), lr=0.25), table([3, 5]).sum() + table([5, 8, 8, 3]).sum())
    assert table.eval()([3, 5, 8])[:, 0].tolist() == [2.5, 4.5, 7.5]
    table.init_rows = lambda ids: torch.zeros(3)
    with pytest.raises(mt.InputError, match="init_rows must return"):
        table.train()([9])


@pytest.mark.parametrize("base", [mt.DynamicEmbedding, mt.DynamicEmbeddingBag])
def test_forward_goes_through_an_overridden_lookup(base):
    class Doubled(base):
        def lookup(self, ids):
            vectors, found = super().lookup(ids)
            return 2 * vectors, found

    assert_close(Doubled(3, seed=0)(RAW.view(4, 5)), 2 * base(3, seed=0)(RAW.view(4, 5)))


def test_the_hashing_trick_shares_rows():
    table = trained(mt.DynamicEmbedding(4, hashing="hash", buckets=7), torch.arange(500) * 7)
    assert len(table) == len(table.eval()(RAW.repeat(2) + torch.arange(40)).unique(dim=0)) == 7


def test_the_quotient_remainder_trick_sums_two_rows():
    table = trained(mt.DynamicEmbedding(4, hashing="qr", buckets=10), torch.arange(100))
    grid = table(torch.arange(100).view(10, 10))
    assert len(table) == 20
    assert_close(grid, grid[:1] + grid[:, :1] - grid[0, 0])
    bags = mt.DynamicEmbeddingBag(4, "mean", hashing="qr", buckets=10)
    bags.load_state_dict(table.state_dict())
    assert_close(bags(torch.arange(100).view(10, 10)), grid.mean(dim=1))
