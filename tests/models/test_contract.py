"""Shared tables, dimensions, sequences, and models as a lookup and then tensors."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import monolith_torch as mt
from monolith_torch.encoding import FeatureIndex, encode
from monolith_torch.features import Bag, Features, Id, Label, Lookup, Sequence, Vector
from tests.cli.commands import train
from tests.models.own import MODELS
from tests.training.runs import assert_same_weights, trainer_of
from tests.waiting import wait_until

SHOP = Features(
    ids=["item", "shop.id", Sequence("seen", length=3, table="item"), Bag("cart", table="item")],
    numbers=["price", Vector("text", size=2)],
    labels=["click", Label("stars", kind="multiclass", classes=[1, 2, 3])],
)
ROWS = {
    "item": [1, 2, 3, 4],
    "shop.id": 7,
    "seen": ["1|2", "3||4", "", "5|1|2|3"],
    "cart": "1|2",
    "price": [1, 2, 3, 4],
    "text": [[1, 2], [3, 4], None, [0, 1]],
}
DIMS = {"init_scale": 0.5, "per_feature": {"shop.id": {"dim": 3}}}


def batch_of(features, rows):
    return mt.Batch.from_arrow(features, features.encode(features.tabulate(rows), labelled=False))


def with_ids_as_vectors(model):
    for name in model.tables:
        model.tables[name].assign(range(1, 10), torch.arange(1.0, 10)[:, None], segment="vector")
    return model.eval()


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_is_its_lookup_and_then_a_function_that_exports(kind):
    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = kind(SHOP, table=DIMS)
            for weights in mt.dense_parameters(self.model):
                nn.init.normal_(weights, std=0.2)

        def forward(self, inputs):
            return self.model.forward_dense(**inputs)

    dense, batch = Dense(), batch_of(SHOP, ROWS)
    with torch.no_grad():
        inputs = dense.model.dense_inputs(batch_of(SHOP, ROWS | {"item": 9}))
        assert_close(
            torch.export.export(dense, (inputs,)).module()(dense.model.dense_inputs(batch)),
            dense.model(batch),
        )


@pytest.mark.parametrize("kind", MODELS)
def test_features_of_any_dimension_are_all_trained_and_saved(kind, tmp_path):
    data = mt.data.frame(pd.DataFrame(ROWS | {"click": [0, 1, 0, 1], "stars": [1, 2, 3, 1]}), features=SHOP)
    model = kind(SHOP, table=DIMS)
    before = [weights.clone() for weights in mt.dense_parameters(model)]
    trainer_of(model).fit(data, epochs=2).save(tmp_path)
    assert not any(map(torch.equal, before, mt.dense_parameters(model)))
    assert list(model.tables) == ["item", "shop.id"]
    assert_same_weights(mt.load(tmp_path).model, model)


def test_the_layout_says_where_each_feature_is():
    model = mt.models.WideAndDeep(SHOP, dim=2, table=DIMS)
    rows, numbers = model.embed(batch := batch_of(SHOP, ROWS))
    inputs = torch.cat([model.dense_inputs(batch)["vectors"], numbers], dim=1)
    expected = {name: rows[name][:, :-4] for name in rows} | {"price": numbers[:, :1], "text": numbers[:, 1:]}
    assert_close({name: inputs[:, place] for name, place in model.input_layout.items()}, expected)
    assert model.input_width == inputs.shape[1] == 12
    with pytest.raises(mt.InputError, match=r"\[2, 3\] cannot be stacked"):
        rows.stack("vector")


def test_features_of_one_table_are_each_pooled_in_their_own_way():
    model = with_ids_as_vectors(mt.models.DCNv2(SHOP, dim=1))
    rows, _ = model.embed(batch := batch_of(SHOP, ROWS))
    assert rows["seen"].flatten().tolist() == pytest.approx([3 / 2**0.5, 7 / 2**0.5, 0, 6 / 3**0.5])
    assert rows["cart"].flatten().tolist() == [3] * 4
    model = with_ids_as_vectors(
        mt.models.DCNv2(SHOP, dim=1, table={"per_feature": {"cart": {"mode": "mean"}}})
    )
    assert model.embed(batch)[0].stack()[0].flatten().tolist() == pytest.approx([1, 3 / 2**0.5, 1.5, 7])


@pytest.mark.parametrize("unpooled", [[], ["seen"]])
def test_an_id_in_two_features_is_counted_twice_and_takes_one_step(unpooled):
    features = Features(["item", Sequence("seen", table="item")], labels=["y"])
    model = mt.models.Model(features, 1, table={"min_count": 2, "init": "zeros"}, unpooled=unpooled)
    optimizer = mt.optim.Adagrad(mt.sparse_parameters(model), lr=0.5)
    rows, _ = model.embed(batch_of(features, {"item": [1, 2], "seen": ["1", "3"]}))
    (3 * rows["item"].sum() - rows["seen"].sum()).backward()
    optimizer.step()
    assert model.tables["item"].ids().tolist() == [1]
    assert model.tables["item"].read(1).item() == pytest.approx(-0.5)


def test_mistakes_in_sharing_are_named():
    with pytest.raises(mt.InputError, match="share the table 'item', which cannot have both dim=4 and dim=8"):
        mt.models.DCNv2(SHOP, table={"per_feature": {"item": {"dim": 4}, "seen": {"dim": 8}}})
    with pytest.raises(mt.InputError, match="'b' has no table of its own"):
        Features([Id("a", table="b"), Id("b", table="c")])
    with pytest.raises(mt.InputError, match="'cart' is not one; there are seen"):
        mt.models.Model(SHOP, unpooled=["cart"])
    with pytest.raises(mt.InputError, match="'seen' is not unpooled"):
        mt.models.Model(SHOP).embed(batch_of(SHOP, ROWS))[0].sequence("seen")


def test_encode_gives_an_id_one_number_in_a_shared_table(tmp_path):
    features = Features(["item", Sequence("seen", table="item")], labels=["y"])
    encode(mt.data.frame({"item": [1, 2], "seen": ["2||1", "3"], "y": [0, 1]}, features=features), tmp_path)
    one, two, three = FeatureIndex.open(tmp_path).positions("item", [1, 2, 3])
    [batch] = (data := mt.data.files(tmp_path)).batches()
    assert [bags.ids.tolist() for bags in batch.ids.values()] == [[one, two], [two, one, three]]
    assert data.features.tables == features.tables


def test_parallel_sequences_stay_aligned():
    side = {"seen": [1, 3, 4], "tags": ["5", "1|2", "7"]}
    tags = Lookup("tags", key="seen", value=Bag("tags")).filled(side)
    past = Lookup("past", key="user", value=Sequence("past", length=4)).filled(
        {"user": [1], "past": ["2||3"]}
    )
    features = Features([Sequence("seen", length=4), Sequence("stars", length=4), tags, past], labels=["y"])
    features = Features.from_json(features.to_json(), features.arrays())
    rows = {
        "seen": ["1||3", [4, 2, None], None, "9|8|1||2|4"],
        "stars": ["1|2|3", "|5|6", "", "1|2|3|4|5|6"],
        "user": [1, 2, 1, None],
    }
    model = mt.models.Model(features, 1, table={"mode": "sum"}, unpooled=list(features.sequences))
    found, _ = with_ids_as_vectors(model).embed(batch_of(features, rows))
    expected = {
        "seen": [[0, 1, 0, 3], [0, 4, 2, 0], [0, 0, 0, 0], [1, 0, 2, 4]],
        "stars": [[0, 1, 2, 3], [0, 0, 5, 6], [0, 0, 0, 0], [3, 4, 5, 6]],
        "tags": [[0, 5, 0, 3], [0, 7, 0, 0], [0, 0, 0, 0], [5, 0, 0, 7]],
        "past": [[0, 2, 0, 3], [0, 0, 0, 0], [0, 2, 0, 3], [0, 0, 0, 0]],
    }
    for name, values in expected.items():
        vectors, mask = found.sequence(name)
        assert vectors.squeeze(2).tolist() == values and torch.equal(mask, torch.tensor(values) > 0)
    pooled, _ = with_ids_as_vectors(mt.models.Model(features, 1, table={"mode": "sum"})).embed(
        batch_of(features, rows)
    )
    assert pooled["seen"].flatten().tolist() == [4, 6, 0, 15]


class Attention(mt.models.Model):
    def __init__(self, features, dim=8):
        super().__init__(features, dim, table={"init_scale": 0.5}, unpooled=["seen", "liked"])
        self.output = nn.Linear(dim, 1)

    def forward_dense(self, vectors, numbers, sequences):
        (seen, mask), (liked, _) = sequences["seen"], sequences["liked"]
        weights = (seen @ vectors[:, :, None]).masked_fill(~mask[:, :, None], -1e4).softmax(dim=1)
        return self.output((weights * liked).sum(dim=1))


def test_attention_learns_what_pooling_cannot_see(tmp_path):
    random = np.random.default_rng(0)
    seen, liked = (
        random.random((3000, 9)).argsort()[:, :4],
        random.permuted(np.tile([0, 0, 1, 1], (3000, 1)), axis=1),
    )
    asked = np.arange(3000), random.integers(4, size=3000)
    features = Features(
        ["item", Sequence("seen", length=5, table="item"), Sequence("liked", length=5)], labels="y"
    )
    data = mt.data.frame(
        {"item": seen[asked], "seen": seen, "liked": liked, "y": liked[asked]}, features=features
    )
    train_rows, test_rows = data.split_by_time(0.8)
    assert trainer_of(mt.models.DeepFM(features)).fit(train_rows).evaluate(test_rows)["auc"] < 0.6
    trainer = trainer_of(Attention(features)).fit(train_rows, epochs=2)
    assert trainer.evaluate(test_rows)["auc"] > 0.95
    trainer.save(tmp_path)
    expected = trainer.model.eval()(next(data.batches(5))).sigmoid().flatten().tolist()
    assert mt.load(tmp_path, model=Attention).predict(data.head()) == pytest.approx(expected, abs=1e-6)


def test_mmoe_is_the_formula_of_its_paper():
    labels = [*SHOP.label_specs, Label("time", kind="regression")]
    model = mt.models.MMoE(Features(SHOP.ids, SHOP.numbers, labels), experts=3, table=DIMS)
    inputs = model.dense_inputs(batch := batch_of(SHOP, ROWS))
    for x, outputs in zip(
        torch.cat([inputs["vectors"], inputs["numbers"]], dim=1), model(batch), strict=True
    ):
        expected = []
        for gate, tower in zip(model.gates, model.towers, strict=True):
            shares = (gate.weight @ x).exp()
            expected.append(
                tower(sum(g * f(x) for g, f in zip(shares / shares.sum(), model.experts, strict=True)))
            )
        assert [len(each) for each in expected] == [1, 3, 1]
        assert_close(outputs, torch.cat(expected))


def test_rows_are_read_and_assigned_by_segment():
    items = mt.models.DeepFM(Features(["item"], labels=["y"]), dim=2).tables["item"]
    items.assign([7], [[1, 2, 3]])
    items.assign(pd.Series(["7", "sku-1"]), np.array([[4, 5], [6, 7]]), segment="vector")
    assert items.read([7, "sku-1", "other"]).tolist() == [[4, 5, 3], [6, 7, 0], [0, 0, 0]]
    assert "sku-1" in items and "other" not in items
    items.assign([8], [[1]], segment="linear")
    assert torch.equal(items.read([8], "vector"), items.init_rows(torch.tensor([8]))[:, :2])
    assert items.read([[7], [8]], "linear").tolist() == [[[3]], [[1]]]
    for arguments, message in [
        (([7], [[1, 2]]), "so name a `segment`"),
        (([7], [[1, 2]], "vectors"), "it has vector, linear"),
        ((["a", ""], [[1], [2]], "linear"), "id number 2 is missing"),
    ]:
        with pytest.raises(mt.InputError, match=message):
            items.assign(*arguments)


def measurements(rows=1000):
    values = np.random.default_rng(0).normal(size=(rows, 2))
    return pd.DataFrame({"a": values[:, 0], "b": values[:, 1], "y": values[:, 0] > values[:, 1]})


@pytest.mark.parametrize("kind", MODELS)
def test_numbers_alone_are_trained_resumed_and_synced(kind, tmp_path):
    first, second = mt.data.frame(measurements(), numbers=["a", "b"], labels=["y"]).slices(2)

    def trainer(**options):
        torch.manual_seed(0)
        return trainer_of(kind(first.features), batch_size=25, optimizer={"dense": {"lr": 0.01}}, **options)

    whole = trainer().fit(first).fit(second)
    assert whole.evaluate(second)["auc"] > 0.95
    trainer(run_dir=tmp_path, sync_every="1h").fit(first)
    expected = whole.model.eval()(next(first.batches(5))).sigmoid().flatten().tolist()
    with mt.load(tmp_path, follow=True, poll_every=0.01) as live:
        resumed = trainer(run_dir=tmp_path, sync_every="1h", resume=True).fit(first).fit(second)
        wait_until(lambda: live.predict(first.head()) == pytest.approx(expected, abs=1e-6))
    assert_same_weights(resumed.model, whole.model)
    assert mt.load(tmp_path).predict(first.head()) == pytest.approx(expected, abs=1e-6)


def test_a_command_chooses_mmoe_and_a_dimension(tmp_path):
    keys = ["model=mmoe", "model.experts=2", "table.per_feature.item_id.dim=5"]
    train(tmp_path, "data=synthetic", "data.rows=500", *keys)
    model = mt.load(tmp_path).model
    assert len(model.experts) == 2 and (model.vector_dims["user_id"], model.vector_dims["item_id"]) == (16, 5)
