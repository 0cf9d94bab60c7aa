from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import monolith_torch as mt
from monolith_torch.nn.model_tables import attach, store_of, without_rows
from monolith_torch.table.local_store import LocalStore
from tests.nn.twins import RAW, assert_same_state, loss_of, numbers, step, trained

SEGMENTS = [mt.Segment("weight", 1, init="zeros"), mt.Segment("vector", 18)]


@pytest.mark.parametrize("other_dim", [4, 6])
@pytest.mark.parametrize("shape", [(3,), (3, 2)])
def test_features_that_share_tables_match_torch(other_dim, shape):
    tables = mt.DynamicEmbeddingCollection(
        [
            mt.TableConfig("item", 4, ["shown", "bought"], mode="mean"),
            mt.TableConfig("user", other_dim),
            mt.TableConfig("context", 4, ["shown"]),
        ]
    )
    twins = {name: tables.init_rows(name, RAW).requires_grad_() for name in tables}
    optimizers = mt.optim.Combined(
        mt.optim.SGD(tables.parameters(), lr=0.1), torch.optim.SGD(twins.values(), lr=0.1)
    )
    for seed in range(3):
        shown, user, bought = numbers(*shape, seed=seed), numbers(3, seed=9), numbers(5, seed=5)
        offsets = torch.tensor([0, 2, 2, 5])
        vectors = tables(
            {"user": RAW[user], "shown": RAW[shown], "bought": mt.Bags(RAW[bought], offsets), "x": 1}
        )
        expected = {
            "shown@item": twins["item"][shown],
            "bought": torch.nn.functional.embedding_bag(bought, twins["item"], offsets[:-1]),
            "user": twins["user"][user],
            "shown@context": twins["context"][shown],
        }
        assert list(vectors) == list(expected)
        assert_close(dict(vectors), expected)
        step(optimizers, sum(map(loss_of, [*vectors.values(), *expected.values()])))
    if shape == (3,):
        assert torch.equal(vectors.concat(), torch.cat(list(vectors.values()), dim=1))
    assert tables.stats()["user"]["rows"] == len(tables["user"]) == len(user.unique())


@pytest.mark.parametrize("options", [{}, {"hashing": "qr", "buckets": 10}])
def test_sqrtn_divides_a_bags_sum_and_its_gradient_by_the_root_of_its_length(options):
    bags = mt.Bags(torch.tensor([7, 1, 2, 3, 14]), torch.tensor([0, 1, 1, 5]))
    outcomes = []
    for mode, divisors in [("sqrtn", [1, 1, 1]), ("sum", [1, 1, 2])]:
        tables = mt.DynamicEmbeddingCollection([mt.TableConfig("a", 4, mode=mode, seed=1, **options)])
        pooled = tables({"a": bags})["a"] / torch.tensor(divisors)[:, None]
        loss_of(pooled).backward()
        outcomes.append((pooled, mt.sparse_parameters(tables)[0].grad))
    assert_close(*outcomes)


@pytest.mark.parametrize("group", ["default", "other"])
def test_stack_gives_features_side_by_side(group):
    configs = [
        mt.TableConfig(name, segments=SEGMENTS, group=g)
        for name, g in zip("abc", ["default", group, "default"], strict=True)
    ]
    tables, ids = mt.DynamicEmbeddingCollection(configs), RAW[numbers(3, 5)]
    vectors = tables(dict(zip("abc", ids, strict=True)))
    expected = torch.stack([tables.init_rows(name, own) for name, own in zip("abc", ids, strict=True)], dim=1)
    assert torch.equal(vectors.stack(), expected)
    assert torch.equal(vectors.stack("vector"), expected[..., 1:])
    assert torch.equal(vectors.concat(), expected.flatten(1))
    with pytest.raises(mt.InputError, match="segment 'bias'"):
        vectors.stack("bias")


def test_stack_passes_over_tables_without_the_segment():
    configs = [mt.TableConfig("cross", segments=SEGMENTS[:1]), mt.TableConfig("a", segments=SEGMENTS)]
    vectors = mt.DynamicEmbeddingCollection(configs)({"cross": RAW, "a": RAW})
    assert torch.equal(vectors.stack("vector"), vectors["a"][:, None, 1:])
    assert vectors.stack("weight").shape == (len(RAW), 2, 1)


@pytest.mark.parametrize("combined", [False, True])
def test_each_segment_can_have_its_own_optimizer(combined):
    tables = mt.DynamicEmbeddingCollection([mt.TableConfig("a", segments=SEGMENTS)])
    weight, vector = (
        part.clone().requires_grad_() for part in tables.init_rows("a", RAW).split([1, 18], dim=1)
    )
    optimizers = [
        mt.optim.Adam(mt.sparse_parameters(tables, segment="weight"), lr=0.1),
        mt.optim.Adagrad(mt.sparse_parameters(tables, segment="vector"), lr=0.2),
        torch.optim.Adam([weight], lr=0.1),
        torch.optim.Adagrad([vector], lr=0.2),
    ]
    for _ in range(4):
        (loss_of(tables({"a": RAW})["a"]) + loss_of(torch.cat([weight, vector], dim=1))).backward()
        for optimizer in [mt.optim.Combined(*optimizers)] if combined else optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(tables({"a": RAW})["a"], torch.cat([weight, vector], dim=1))


def test_the_result_is_the_same_on_any_number_of_threads():
    def state_after_training(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        tables = mt.DynamicEmbeddingCollection([mt.TableConfig(name, 5, min_count=2) for name in "abcdefg"])
        optimizer = mt.optim.Adagrad(tables.parameters())
        for ids in torch.randint(9000, (3, 7, 8000), generator=torch.Generator().manual_seed(0)):
            vectors = tables(dict(zip("abcdefg", ids, strict=True))).stack()
            step(optimizer, (vectors - 1).square().sum())
        return tables.state_dict()

    before = torch.get_num_threads()
    try:
        assert_close(state_after_training(3), state_after_training(1), rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)


def test_vectors_that_are_still_held_are_never_overwritten():
    table = mt.DynamicEmbedding(64)
    kept = table(torch.arange(2000))[5:7].detach()
    for start in range(1, 9):
        trained(table, torch.arange(2000) + 2000 * start)
    assert torch.equal(kept, table.init_rows([5, 6]))


def test_a_prefetched_lookup_reads_early_and_trains_as_usual():
    tables, features = mt.DynamicEmbeddingCollection([mt.TableConfig("a", 2, init="zeros")]), {"a": RAW[:1]}
    with ThreadPoolExecutor(1) as pool:
        tables._prefetch(features, pool.submit)
    tables["a"].assign([0], [[5, 5]])
    step(mt.optim.SGD(tables.parameters(), lr=1), (early := tables(features)["a"]).sum())
    assert (early.tolist(), tables(features)["a"].tolist()) == ([[0, 0]], [[4, 4]])


def test_joining_a_models_tables_keeps_their_rows_apart():
    model = torch.nn.ModuleDict({name: mt.DynamicEmbedding(2) for name in ("user", "item")})
    for name in ("left", "right"):
        model[name] = mt.DynamicEmbeddingCollection(
            [mt.TableConfig("user", 3), mt.TableConfig(name + "s", 3)]
        )
    trained(model["user"])
    model["left"]["user"].assign([5], torch.ones(1, 3))
    before = model.state_dict()
    assert set(store_of(model).configs) == {"user", "item", "left.user", "lefts", "right.user", "rights"}
    assert_same_state(model, before)
    with without_rows(model):
        assert all(key.endswith(("clock", "seed")) for key in model.state_dict())
    attach(model, LocalStore(), move_rows=False)
    assert len(trained(model["user"], [1])) == 1


def test_mistakes_are_named():
    tables = mt.DynamicEmbeddingCollection([mt.TableConfig("a", 2)])
    with pytest.raises(mt.InputError, match="no feature 'a'; it has b"):
        tables({"b": RAW})
    with pytest.raises(mt.InputError, match="feature 'a': ids must be integers"):
        tables({"a": RAW.float()})
    with pytest.raises(mt.InputError, match="expected a mapping"):
        tables(RAW)
    with pytest.raises(mt.InputError, match="vector in default"):
        mt.sparse_parameters(tables, segment="weight")
    for configs in ([mt.TableConfig("a", 2)] * 2, [mt.TableConfig("a", 2, ["x", "x"])]):
        with pytest.raises(mt.InputError):
            mt.DynamicEmbeddingCollection(configs)


def test_bags_large_enough_for_pooled_buffers():
    tables, ids = mt.DynamicEmbeddingCollection([mt.TableConfig(n, 2) for n in "ab"]), torch.arange(40_000)
    vectors = tables({"a": mt.Bags(ids, torch.arange(20_001) * 2), "b": ids})
    assert_close(vectors["a"], tables.init_rows("a", ids).view(-1, 2, 2).sum(dim=1))
    assert torch.equal(vectors["b"], tables.init_rows("b", ids))


def test_printing_shows_each_table_as_it_was_asked_for():
    configs = [
        mt.TableConfig("a", segments=SEGMENTS, expire_after="30d"),
        mt.TableConfig("b", 2, expire_after=90),
    ]
    assert repr(mt.DynamicEmbeddingCollection(configs)).splitlines() == [
        "DynamicEmbeddingCollection(",
        "  a: dim=1+18, rows=0, 2.05kB, expire_after='30d'",
        "  b: dim=2, rows=0, 2.05kB, expire_after='90s'",
        ")",
    ]
    assert repr(mt.DynamicEmbedding(2, max_rows=5)) == "DynamicEmbedding(dim=2, rows=0, 2.05kB, max_rows=5)"


@pytest.mark.parametrize("shape", [(6,), (3, 2), (0,)])
@pytest.mark.parametrize("way", ["cat", "sums", "one", "transposed", "and then whole", "twice"])
def test_features_taken_one_by_one_get_the_gradients_of_the_whole(shape, way):
    configs = [mt.TableConfig("item", 19, ["shown", "bought"], seed=0), mt.TableConfig("user", 19, seed=0)]
    inputs = {name: RAW[numbers(*shape, seed=seed)] for seed, name in enumerate(["shown", "bought", "user"])}
    ours, plain = (mt.DynamicEmbeddingCollection(configs) for _ in range(2))
    for tables in (ours, plain):
        vectors = tables(inputs)
        parts = list(vectors.values() if tables is ours else vectors.stack().unbind(-2))
        if way == "sums":
            loss = sum(number * part.sum() for number, part in enumerate(parts, 1))
        elif way == "transposed":
            loss = sum(part.transpose(0, -1).contiguous().exp().sum() for part in parts)
        else:
            loss = (parts[1] if way == "one" else torch.cat(parts, -1)).exp().sum()
        if way == "twice":
            loss.backward(retain_graph=True)
        step(mt.optim.SGD(tables.parameters()), loss + vectors.stack().sum() if "whole" in way else loss)
    assert_close(ours.state_dict(), plain.state_dict())


@pytest.mark.parametrize("is_whole_first", [False, True])
def test_whoever_takes_the_whole_sees_the_gradients_of_features(is_whole_first):
    tables = mt.DynamicEmbeddingCollection([mt.TableConfig("t", 2, ["a", "b"])])
    vectors = tables({"a": RAW[:1], "b": RAW[:1]})
    whole, one = (vectors.stack(), vectors["b"]) if is_whole_first else (vectors["b"], vectors.stack())[::-1]
    assert torch.autograd.grad(one.sum(), whole)[0].tolist() == [[[0, 0], [1, 1]]]
    assert all(parameter.grad is None for parameter in tables.parameters())


@pytest.mark.parametrize(
    ("loss", "moved"),
    [
        (lambda a, b: a.sgn() * b, [0, -1]),
        (lambda a, b: (torch.complex(a, b).conj() * (1 + 2j)).real, [-1, -2]),
    ],
)
def test_a_gradient_that_torch_has_not_written_out_is_read_rightly(loss, moved):
    config = mt.TableConfig("t", 1, ["a", "b"], init="constant", init_scale=1)
    tables = mt.DynamicEmbeddingCollection([config])
    step(mt.optim.SGD(tables.parameters(), lr=1), loss(*tables({"a": RAW[:1], "b": RAW[1:2]}).values()).sum())
    assert (tables["t"].read(RAW[:2]).ravel() - 1).tolist() == moved


@pytest.mark.parametrize("bags", [False, True])
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_threads_that_share_a_table_give_the_result_of_one(bags, precision):
    def state_after_training(threads):
        torch.set_num_threads(threads)
        configs = [mt.TableConfig(name, 3, seed=0, precision=precision, mode="mean") for name in "ab"]
        tables, random = mt.DynamicEmbeddingCollection(configs), torch.Generator().manual_seed(0)
        for _ in range(2):
            ids = (5000 ** torch.rand(20_000, generator=random)).long()
            ends = torch.randint(20_001, (3000,), generator=random).sort().values
            offsets = torch.cat([torch.tensor([0, 0]), ends, torch.tensor([20_000] * 2)])
            vectors = tables({"a": ids[:7], "b": mt.Bags(ids, offsets) if bags else ids})
            step(mt.optim.Adagrad(tables.parameters()), sum(each.exp().sum() for each in vectors.values()))
        return tables

    before = torch.get_num_threads()
    try:
        assert_same_state(state_after_training(3), state_after_training(1).state_dict())
    finally:
        torch.set_num_threads(before)
