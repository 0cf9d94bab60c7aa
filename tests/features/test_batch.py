"""A batch holds what Arrow's own conversion finds in the encoded rows."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch

import monolith_torch as mt
from monolith_torch.features import Bag, Label, Sequence, Vector

FEATURES = mt.Features(
    ["user", Bag("tags"), Sequence("seen", length=3)], ["price", Vector("text", size=3), "age"], ["a", "b"]
)
RANDOM = np.random.default_rng(0)
RAW = {
    "user": pa.array(RANDOM.integers(2**62, size=50), mask=RANDOM.random(50) < 0.2),
    "tags": RANDOM.choice(["a|b", "c", ""], 50),
    "seen": RANDOM.choice(["1|2|3|4", "5||6", ""], 50),
    "text": RANDOM.random((50, 3)).tolist(),
    **{name: RANDOM.integers(2, size=50) for name in ("price", "age", "a", "b")},
}
CUTS = {
    "whole": lambda table: table,
    "slice": lambda table: table.slice(7, 20),
    "one": lambda table: table.slice(49),
    "none": lambda table: table.slice(3, 0),
    "pieces": lambda table: pa.concat_tables([table.slice(30), table.slice(5, 0), table.slice(2, 9)]),
    "reordered": lambda table: table.select(table.column_names[::-1]),
    "narrow": lambda table: table.set_column(0, "user", table["user"].cast(pa.list_(pa.int64()))),
}


def encoded():
    return FEATURES.encode(pa.table(RAW))


def lists(bags, values):
    return [part.tolist() for part in values.split(bags.offsets.diff().tolist())] if len(bags) else []


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_any_rows_of_encoded_examples(cut):
    batch, rows = mt.Batch.from_arrow(FEATURES, examples := cut(encoded())), examples.to_pylist()
    assert {name: lists(bags, bags.ids) for name, bags in batch.ids.items()} == {
        name: [row[name] for row in rows] for name in FEATURES.id_names
    }
    assert lists(batch.ids["seen"], batch.ids["seen"].positions) == [row["positions:seen"] for row in rows]
    assert batch.numbers.tolist() == [[row["price"], *row["text"], row["age"]] for row in rows]
    assert batch.labels.tolist() == [[row["a"], row["b"]] for row in rows]


@pytest.mark.parametrize("names", [FEATURES.id_names, ["seen", "user"]])
def test_packed_ids_are_looked_up_as_a_dict_of_them_is(names):
    tables = mt.DynamicEmbeddingCollection([mt.TableConfig(name, 4) for name in names])
    packed, other = (mt.Batch.from_arrow(FEATURES, encoded()).ids for _ in range(2))
    tables._prepare(packed)
    torch.testing.assert_close(tables(packed).stack(), tables(dict(other)).stack(), rtol=0, atol=0)
    assert packed.is_packed and not packed.prepared


def test_ids_that_are_changed_after_they_were_prepared_are_looked_up_as_changed():
    tables = mt.DynamicEmbeddingCollection([mt.TableConfig(name, 4) for name in FEATURES.id_names])
    tables._prepare(ids := mt.Batch.from_arrow(FEATURES, encoded()).ids)
    ids["user"].ids.fill_(5)
    assert len(tables(ids)["user"].unique(dim=0)) == 2  # with the zeros of the missing ones


def test_the_ids_serve_as_a_dict():
    ids = mt.Batch.from_arrow(FEATURES, encoded()).ids
    assert list(ids | {"x": 1}) == [*FEATURES.id_names, "x"] and list({"x": 1} | ids)[1:] == list(ids)
    assert list(pickle.loads(pickle.dumps(ids))) == list(ids)
    assert len(ids.pop("tags")) == 50 and (len(ids), "tags" in ids, "user" in ids) == (2, False, True)


def test_a_missing_label_stays_missing_through_pandas():
    features = mt.Features(["user"], labels=[Label("a")])
    examples = features.encode(pa.table(RAW | {"a": [None, 1] * 25}))
    again = pa.Table.from_pandas(examples.to_pandas(), examples.schema)
    labels = [mt.Batch.from_arrow(features, each).labels for each in (examples, again)]
    assert again["a"].null_count == 25
    torch.testing.assert_close(*labels, equal_nan=True)
