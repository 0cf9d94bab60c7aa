import subprocess
import sys
from functools import partial

import pytest
import torch
import torchrec
from torch.nn import init
from torch.testing import assert_close
from torchrec import EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM, DLRM_DCN

import monolith_torch as mt
from monolith_torch.nn.torchrec import EmbeddingBagCollection, EmbeddingCollection
from tests.nn.twins import RAW, loss_of, numbers, step

MODELS = {
    "DLRM": lambda tables: DLRM(tables, 3, [8, 4], [5, 1]),
    "DLRM_DCN": lambda tables: DLRM_DCN(tables, 3, [8, 4], [5, 1], 2, 3),
    "SimpleDeepFMNN": lambda tables: SimpleDeepFMNN(3, tables, 8, 5),
}


def configs(kind, dims=(4, 4, 4), shared="x", **options):
    features = {"item": ["shown", "bought"], "user": [], "context": [shared]}
    return [
        kind(name=name, embedding_dim=dim, num_embeddings=len(RAW), feature_names=own, **options)
        for (name, own), dim in zip(features.items(), dims, strict=True)
    ]


def inputs(keys=("shown", "bought", "user", "x"), seed=0, lengths=None):
    """The same bags, of raw ids and of row numbers."""
    lengths = (numbers(len(keys) * 6, seed=seed) % 4).int() if lengths is None else lengths
    values = numbers(int(lengths.sum()), seed=seed + 1)
    weights = torch.linspace(0.5, 2, len(values))
    return [KeyedJaggedTensor(list(keys), own, weights, lengths) for own in (RAW[values], values)]


def copy_weights(theirs, ours):
    for name, table in theirs.items():
        ours[name].assign(RAW, table.weight)


@pytest.mark.parametrize("keys", [("shown", "bought", "user", "x"), ("x", "user", "more", "bought", "shown")])
@pytest.mark.parametrize(("dims", "shared"), [((4, 4, 4), "x"), ((4, 20, 4), "shown")])
@pytest.mark.parametrize("pooling", ["SUM", "MEAN", "weighted"])
def test_pooled_outputs_and_gradients_equal_torchrecs(keys, dims, shared, pooling):
    ours, theirs = (
        kind(
            configs(EmbeddingBagConfig, dims, shared, pooling=getattr(PoolingType, pooling, PoolingType.SUM)),
            pooling == "weighted",
        )
        for kind in (EmbeddingBagCollection, torchrec.EmbeddingBagCollection)
    )
    copy_weights(theirs.embedding_bags, ours)
    optimizer = mt.optim.Combined(
        mt.optim.SGD(ours.parameters(), 0.1), torch.optim.SGD(theirs.parameters(), 0.1)
    )
    uneven = torch.tensor([0, 2] * len(keys))  # as many ids as bags, and yet not one each
    for seed, lengths in enumerate([None, torch.ones_like(uneven), uneven, torch.zeros_like(uneven), None]):
        raw, numbered = inputs(keys, seed, lengths)
        got, expected = ours(raw), theirs(numbered)
        assert type(got) is type(expected)
        assert (got.keys(), got.length_per_key()) == (expected.keys(), expected.length_per_key())
        assert_close(got.values(), expected.values())
        step(optimizer, loss_of(got.values()) + loss_of(expected.values()))


@pytest.mark.parametrize("need_indices", [False, True])
def test_unpooled_outputs_equal_torchrecs(need_indices):
    ours, theirs = (
        kind(configs(EmbeddingConfig, shared="shown"), need_indices=need_indices)
        for kind in (EmbeddingCollection, torchrec.EmbeddingCollection)
    )
    copy_weights(theirs.embeddings, ours)
    raw, numbered = inputs()
    got, expected = ours(raw), theirs(numbered)
    assert list(got) == list(expected)
    assert ours.embedding_names_by_table() == theirs.embedding_names_by_table()
    for name, jagged in expected.items():
        assert_close((got[name].values(), got[name].lengths()), (jagged.values(), jagged.lengths()))
        assert_close(got[name].weights_or_none(), RAW[jagged.weights()] if need_indices else None)


@pytest.mark.parametrize("name", MODELS)
def test_torchrecs_models_train_on_raw_ids_as_on_their_own_tables(name):
    ours, theirs = (
        kind(configs(EmbeddingBagConfig))
        for kind in (EmbeddingBagCollection, torchrec.EmbeddingBagCollection)
    )
    copy_weights(theirs.embedding_bags, ours)
    losses = []
    for side, (tables, package) in enumerate([(ours, mt.optim), (theirs, torch.optim)]):
        torch.manual_seed(0)
        model, dense = MODELS[name](tables), torch.randn(6, 3)
        others = [p for p in model.parameters() if p not in set(tables.parameters())]
        optimizer = mt.optim.Combined(package.SGD(tables.parameters(), 1), torch.optim.SGD(others, 0.1))
        for _ in range(10):
            losses.append(loss_of(model(dense, inputs()[side])))
            step(optimizer, losses[-1])
    assert_close(losses[:10], losses[10:])
    assert losses[9] < losses[0]


def test_policies_and_first_values_come_from_the_arguments():
    tables = configs(EmbeddingBagConfig, weight_init_min=0.5, weight_init_max=0.5)
    ours = EmbeddingBagCollection(tables, device="meta", max_rows=3, table_options={"user": {"max_rows": 1}})
    assert (ours.init_rows("user", RAW) == 0.5).all()
    step(mt.optim.SGD(ours.parameters()), ours(inputs()[0]).values().sum())
    assert [len(ours[name]) for name in ours] == [3, 1, 3]
    with pytest.raises(mt.InputError, match="no such table: usr"):
        EmbeddingBagCollection(tables, table_options={"usr": {}})


@pytest.mark.parametrize(
    "init_fn",
    [
        None,
        init.zeros_,
        init.ones_,
        init.normal_,
        init.xavier_uniform_,
        init.kaiming_normal_,
        partial(init.uniform_, a=-1, b=1),
        partial(init.constant_, val=-0.5),
        lambda weights: weights.data.normal_(std=3),
    ],
)
def test_first_values_are_distributed_as_init_fn_has_them_in_torchrec(init_fn):
    torch.manual_seed(0)
    config = EmbeddingBagConfig(name="t", embedding_dim=16, num_embeddings=4000, init_fn=init_fn)
    theirs = torchrec.EmbeddingBagCollection([config]).embedding_bags["t"].weight.detach()
    ours = EmbeddingBagCollection([config])(
        KeyedJaggedTensor(["t"], torch.arange(4000), None, torch.ones(4000).int())
    )
    levels = torch.tensor([0.02, 0.2, 0.5, 0.8, 0.98])
    assert_close(ours.values().quantile(levels), theirs.quantile(levels), atol=0.06 * theirs.std(), rtol=0)


@pytest.mark.parametrize(
    "field",
    [
        {"init_fn": init.uniform_},
        {"init_fn": init.orthogonal_},
        {"init_fn": init.trunc_normal_},
        {"init_fn": partial(init.normal_, mean=1)},
        {"init_fn": lambda weights: weights.normal_().mul_(2)},
        {"init_fn": lambda weights: weights[0].zero_()},
        {"init_fn": lambda weights: weights.copy_(torch.ones(len(RAW), 4))},
        {"weight_init_min": 0.0},
        {"data_type": torchrec.DataType.INT8},
        {"num_embeddings_post_pruning": 3},
        {"need_pos": True},
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused(field):
    with pytest.raises(mt.InputError, match=f"table 'item'.*{next(iter(field))}"):
        EmbeddingCollection(configs(EmbeddingConfig, **field))


def test_a_data_type_of_16_bits_is_the_precision():
    for name, precision in {"FP16": "float16", "BF16": "bfloat16"}.items():
        tables = EmbeddingCollection(configs(EmbeddingConfig, data_type=torchrec.DataType[name]))
        assert tables["item"].config.precision == precision


def test_init_rows_takes_the_place_of_init_fn():
    class Own(EmbeddingBagCollection):
        def init_rows(self, table, ids):
            return torch.ones(len(ids), 4)

    tables = Own(configs(EmbeddingBagConfig, init_fn=init.orthogonal_))
    assert (tables(inputs(lengths=torch.ones(8).int())[0]).values() == 1).all()


def test_changing_the_input_before_backward_does_not_move_the_gradient():
    ours, expected = (EmbeddingBagCollection(configs(EmbeddingBagConfig), seed=0) for _ in range(2))
    for tables in (ours, expected):
        loss = loss_of(tables(raw := inputs()[0]).values())
        if tables is ours:
            raw.values().zero_(), raw.offsets().zero_()
        step(mt.optim.SGD(tables.parameters(), lr=1), loss)
    assert_close(ours.state_dict(), expected.state_dict())


def test_the_tables_import_neither_torch_nor_torchrec():
    code = "import sys, monolith_torch.table.local_store; assert not {'torch', 'torchrec'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
