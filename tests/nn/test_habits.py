"""What people do to any PyTorch model. Most tests do the same to a twin on `nn.Embedding`."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import monolith_torch as mt
from monolith_torch.nn.model_tables import store_of
from tests.nn.twins import (
    RAW,
    Model,
    assert_same_state,
    dynamic_model,
    loss_of,
    numbers,
    step,
    trained,
    twin_of,
)


def assert_like_torch(habit):
    """`habit(model, optimizer, ids)` is one step. It must leave both models the same, and changed."""
    dynamic = dynamic_model()
    twin, results = Model(twin_of(dynamic.table)), []
    for model, package in ((dynamic, mt.optim), (twin, torch.optim)):
        rows = package.SGD(model.table.parameters(), lr=0.3)
        optimizer = mt.optim.Combined(rows, torch.optim.Adam(model.head.parameters(), lr=0.1))
        returned = [habit(model, optimizer, numbers(6, seed=seed)) for seed in range(4)]
        results.append((returned, model(torch.arange(len(RAW)))))
    assert_close(*results)
    assert not torch.equal(results[0][1], dynamic_model()(torch.arange(len(RAW))))
    return dynamic


def test_only_step_changes_rows():
    model = trained(dynamic_model(min_count=2, max_rows=5), numbers(30))
    before, optimizer = copy.deepcopy(model.state_dict()), mt.optim.Adagrad(mt.sparse_parameters(model), lr=1)
    model(numbers(30, seed=1)).sum().backward()
    assert_same_state(model, before)
    optimizer.step()
    assert not torch.equal(model.state_dict()["table.rows.table.weights"], before["table.rows.table.weights"])


@pytest.mark.parametrize("way", ["eval", "no_grad", "inference_mode", "frozen"])
def test_evaluation_changes_nothing_at_all(way):
    model = trained(dynamic_model(min_count=2, max_rows=5), numbers(30))
    model.zero_grad()
    before, optimizer = copy.deepcopy(model.state_dict()), mt.optim.Adagrad(mt.sparse_parameters(model))
    model.train(way != "eval").table.requires_grad_(way != "frozen")
    with getattr(torch, way, torch.enable_grad)():
        loss = model(numbers(30, seed=1)).sum()
    if loss.requires_grad:
        loss.backward()
    optimizer.step()
    assert_same_state(model, before)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("owner", ["model", "optimizer"])
def test_zero_grad(owner, set_to_none):
    def habit(model, optimizer, ids):
        model(torch.tensor([len(RAW) - 1])).sum().backward()
        (model if owner == "model" else optimizer).zero_grad(set_to_none)
        loss_of(model(ids % 10)).backward()
        optimizer.step()

    assert int(RAW[-1]) not in assert_like_torch(habit).table


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping(clip):
    def habit(model, optimizer, ids):
        model.zero_grad()
        loss_of(model(ids) + model(ids.flip(0))).backward()
        norm = clip(model.parameters(), 0.05)
        optimizer.step()
        return norm

    assert_like_torch(habit)


def test_grad_scaler():
    def habit(model, optimizer, ids):
        scaler = torch.amp.GradScaler("cpu")
        optimizer.zero_grad()
        scaler.scale(loss_of(model(ids))).backward()
        scaler.step(optimizer)
        scaler.update()

    assert_like_torch(habit)


def test_an_overflow_under_grad_scaler_leaves_rows_as_they_were():
    model, scaler = trained(dynamic_model(), numbers(3)), torch.amp.GradScaler("cpu", init_scale=2.0**120)
    before, optimizer = copy.deepcopy(model.state_dict()), mt.optim.SGD(mt.sparse_parameters(model))
    scaler.scale(1e9 * model(numbers(9)).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert_same_state(model, before)
    assert scaler.get_scale() == 2.0**119


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_gradient_that_is_not_finite_is_announced_and_changes_no_table(poison):
    tables = mt.DynamicEmbeddingCollection([mt.TableConfig("a", 2), mt.TableConfig("b", 3)])
    before, vectors = tables.state_dict(), tables({"a": [1, 2], "b": [3, 4]})
    with pytest.raises(FloatingPointError, match="id 4 in table 'b'"):
        step(mt.optim.SGD(tables.parameters()), vectors["a"].sum() + vectors["b"][1, 2] * poison)
    assert_same_state(tables, before)


def test_autocast():
    def habit(model, optimizer, ids):
        with torch.autocast("cpu", torch.bfloat16):
            scores = model(ids)
        step(optimizer, loss_of(scores.float()))
        return scores

    assert_like_torch(habit)


def test_schedulers():
    schedulers = {}

    def habit(model, optimizer, ids):
        if model not in schedulers:
            schedulers[model] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        step(optimizer, loss_of(model(ids)))
        schedulers[model].step()

    assert_like_torch(habit)


def test_closures():
    def habit(model, optimizer, ids):
        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model(ids))).backward()
            return loss

        with torch.no_grad():
            return optimizer.step(closure) + optimizer.optimizers[0].step(closure)

    assert_like_torch(habit)


def test_editing_vectors_in_place_and_checkpointing_activations():
    def habit(model, optimizer, ids):
        hook = model.table.register_forward_hook(lambda _, __, vectors: vectors.mul_(2).relu_())
        step(optimizer, loss_of(torch.utils.checkpoint.checkpoint(model, ids, use_reentrant=False)))
        hook.remove()

    assert_like_torch(habit)


def test_torch_compile():
    def habit(model, optimizer, ids):
        # The default backend needs a C++ compiler. This one traces forward and backward in the same way.
        is_dynamic = isinstance(model.table, mt.DynamicEmbedding)
        scores = (torch.compile(model, backend="aot_eager") if is_dynamic else model)(ids)
        step(optimizer, loss_of(scores))
        return scores

    assert_like_torch(habit)


def test_torch_compile_on_bags_and_collections():
    bags, tables = (
        mt.DynamicEmbeddingBag(3),
        mt.DynamicEmbeddingCollection([mt.TableConfig(n, 3) for n in "ab"]),
    )

    def score(ids):
        vectors = tables({"a": ids[0], "b": ids[1]})
        return bags(ids.T) * vectors["a"] + vectors.stack().sum(dim=1) + vectors.concat()[:, 3:]

    for ids in (RAW.view(2, 10), RAW.view(4, 5)):
        assert_close(torch.compile(score, backend="eager")(ids), score(ids))


BAGS = mt.Bags(RAW[:4], torch.tensor([0, 1, 1, 4]))


@pytest.mark.parametrize(
    ("table", "use"),
    [
        (mt.DynamicEmbedding(3), lambda table: table(BAGS)),
        (mt.DynamicEmbedding(3), lambda table: table(mt.Bags(BAGS.ids, BAGS.offsets, torch.arange(4.0)))),
        (mt.DynamicEmbedding(3, padding_idx=0), lambda table: table.lookup(RAW)),
        (mt.DynamicEmbeddingBag(3, "max", padding_idx=0), lambda table: table(BAGS)),
        (
            mt.DynamicEmbeddingCollection([mt.TableConfig("a", 2), mt.TableConfig("b", 3)]),
            lambda tables: tables({"a": BAGS, "b": [1, 2, 3]}).concat(),
        ),
    ],
    ids=["bags", "weighted", "lookup", "max", "collection"],
)
def test_torch_compile_on_each_kind_of_input(table, use, monkeypatch):
    for module in ("embedding", "collection"):  # the slow way, which is for an `init_rows` of one's own
        monkeypatch.delattr(f"monolith_torch.nn.{module}.draw_first_values")
    assert_close(torch.compile(use, backend="eager")(table), use(table))


def test_parameter_groups():
    configs = [mt.TableConfig(name, 2, group=name, init="zeros") for name in ("slow", "fast")]
    tables = mt.DynamicEmbeddingCollection(configs)
    optimizer = mt.optim.SGD([{"params": mt.sparse_parameters(tables, group="slow")}], lr=1)
    optimizer.add_param_group({"params": mt.sparse_parameters(tables, group="fast"), "lr": 3})
    step(optimizer, tables({"slow": [1], "fast": [1]}).stack().sum())
    assert tables({"slow": [1], "fast": [1]}).concat().tolist() == [[-1, -1, -3, -3]]


def test_a_stock_optimizer_refuses_a_table_unless_it_is_frozen():
    model = dynamic_model()
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(mt.InputError, match=r"mt\.dense_parameters\(model\)"):
        step(optimizer, model(numbers(3)).sum())
    model.table.requires_grad_(False)
    step(optimizer, model(numbers(3)).sum())
    assert len(optimizer.state) == 2


def test_a_penalty_on_all_parameters_is_refused_and_not_skipped():
    model = dynamic_model()
    with pytest.raises(mt.InputError, match="weight_decay"):
        sum(parameter.square().sum() for parameter in model.parameters()).backward()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_to_changes_the_vectors_and_not_the_rows(dtype):
    model = trained(dynamic_model().to(dtype), numbers(5))
    assert model.table(RAW).dtype == dtype
    assert model.state_dict()["table.rows.table.weights"].dtype == torch.float32
    assert len(model.table) == len(numbers(5).unique())


def test_to_another_device_delivers_there_and_leaves_rows_on_the_host():
    table = trained(mt.DynamicEmbedding(2))
    expected = table(RAW)
    assert {each.device.type for each in table.to("meta").lookup(RAW)} == {"meta"}
    assert torch.equal(table.to_empty(device="cpu")(RAW), expected)


@pytest.mark.parametrize("joined", [False, True])
def test_under_ddp_a_local_table_refuses_to_train(tmp_path, monkeypatch, joined):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = trained(dynamic_model(), numbers(5))
    if joined:
        store_of(model)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with pytest.raises(mt.InputError, match="drift apart"):
            nn.parallel.DistributedDataParallel(model)(numbers(3))
        model.table.requires_grad_(False)
        assert_close(nn.parallel.DistributedDataParallel(model)(numbers(3)), model(numbers(3)))
    finally:
        torch.distributed.destroy_process_group()
