import dataclasses
import decimal
import json
import random
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import monolith_torch as mt
from monolith_torch.features import Bag, Features, Sequence, Vector
from tests.data.examples import examples
from tests.features.test_ids import id_of


def encoded(spec, values, **settings):
    features = Features([spec], **settings)
    return features.encode(features.tabulate({"x": values}), labelled=False)["x"].to_pylist()


PRINTERS = {
    "json": json.dumps,
    "tight json": lambda items: json.dumps(items, separators=",:", ensure_ascii=False),
    "python": str,
    "tuple": lambda items: str(tuple(items)),
    "numpy": lambda items: str(np.array(items)),
    "numpy's items": lambda items: str(list(np.array(items))),
}


@pytest.mark.parametrize("printer", PRINTERS)
@pytest.mark.parametrize("delimiter", "|, ")
def test_a_printed_list_gives_the_ids_of_the_list(printer, delimiter):
    draw = random.Random(0)
    words = [
        "a",
        "b c",
        "it's",
        'say "x"',
        "a, b",
        "x|y",
        "映画",
        "back\\slash",
        "[1]",
        "007",
        "both ' \"",
        "...",
    ]
    lists = [draw.choices(draw.choice([words, range(-5, 10**12)]), k=draw.randrange(40)) for _ in range(60)]
    for chosen in (lists, [each for each in lists if all(isinstance(item, int) for item in each)]):
        texts = list(map(PRINTERS[printer], chosen))
        expected = [[id_of(item) if isinstance(item, str) else item for item in each] for each in chosen]
        assert encoded(Bag("x", delimiter=delimiter), texts) == expected


def test_printed_lists_stand_among_other_values():
    texts = ["[1., 2.]", "3|4", None, "[5, null, nan]", "[deleted]", "[]", "{6, 7}"]
    expected = [[1, 2], [3, 4], [], [5], [id_of("[deleted]")], [], [6, 7]]
    assert encoded(Bag("x"), texts) == expected
    assert encoded(Bag("x"), [*texts, [8]]) == [*expected, [8]]
    assert encoded(Bag("x", delimiter=","), ["[a, b]"]) == [[id_of("a"), id_of("b")]]


@pytest.mark.parametrize(
    "text", [str(np.arange(2000)), str(np.array(["a"] * 2000)), "[1.5, 2]", "[1.2e+18 1.0e+00]"]
)
def test_a_list_that_lost_ids_when_it_was_printed_is_refused(text):
    with pytest.raises(mt.InputError, match=r"row 2.*has lost ids"):
        encoded(Bag("x"), ["[1]", text])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_column_of_lists_is_a_bag_or_a_vector(tmp_path, suffix):
    frame = pd.DataFrame(
        {
            "seen": ["[11, 12]", None, "[]"],
            "name": ["[1984]", "[deleted]", "a"],
            "text": [[0.5, 1.0]] * 3,
            "y": 1,
        }
    )
    getattr(frame, f"to_{suffix}")(tmp_path / f"log.{suffix}")
    data = mt.data.files(tmp_path / f"log.{suffix}", ids=["seen", "name"], numbers=["text"], labels=["y"])
    assert data.features.numbers == (Vector("text", size=2),)
    assert examples(data).select(["seen", "name", "text"]).to_pydict() == {
        "seen": [[11, 12], [], []],
        "name": [[id_of(name)] for name in frame.name],
        "text": [[0.5, 1]] * 3,
    }


def test_padding_is_dropped_before_the_cut():
    seen = [[11, 12, 0, 0, 0], [0, 0, 0, 13, 14], [0] * 5, [1, 2, 3, 0, 4], []]
    data = mt.data.frame({"seen": seen, "y": [0, 1, 0, 1, 0]}, ids=[Sequence("seen", length=3)], labels=["y"])
    model = mt.models.DeepFM(data.features, table={"padding_idx": 0})
    mt.Trainer(model, features=data.features, progress=False).fit(data)
    assert model.tables["seen"].ids().tolist() == [2, 3, 4, 11, 12, 13, 14]
    found = examples(data.with_features(Features.from_json(model.features.to_json())))
    assert found["seen"].to_pylist() == [[11, 12], [13, 14], [], [2, 3, 4], []]
    assert found["positions:seen"].to_pylist() == [[1, 0], [1, 0], [], [3, 2, 0], []]


@pytest.mark.parametrize("is_told", [False, True])
def test_a_plain_modules_padding_is_dropped_before_the_cut_too(is_told):
    class Own(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = mt.DynamicEmbeddingCollection([mt.TableConfig("seen", 4, padding_idx=0)])

        def forward(self, batch):
            return self.tables(batch.ids)["seen"].sum(dim=1, keepdim=True)

    rows = {"seen": [[11, 12, 0, 0, 0], [13, 0, 0, 0, 0]], "y": [0, 1]}
    data, model = mt.data.frame(rows, ids=[Sequence("seen", length=3)], labels=["y"]), Own()
    mt.Trainer(model, features=data.features if is_told else None, progress=False).fit(data)
    assert model.tables["seen"].ids().tolist() == [11, 12, 13]


def test_printed_lists_in_parquet_are_found_among_words_for_none(tmp_path):
    pd.DataFrame({"seen": ["[1, 2]", "nan"]}).to_parquet(tmp_path / "log.parquet")
    assert examples(mt.data.files(tmp_path, ids=["seen"]))["seen"][0].as_py() == [1, 2]


def test_spaces_around_an_id_and_separate_accents_make_no_other_id():
    texts = [
        " café",
        "café\u00a0",
        unicodedata.normalize("NFD", "café"),
        unicodedata.normalize("NFD", "한글"),
        " 7\t",
        " ",
    ]
    expected = [[id_of("café")]] * 3 + [[id_of("한글")], [7], []]
    assert encoded("x", texts) == encoded(Bag("x"), [[text] for text in texts]) == expected
    assert encoded("x", [*map(str.encode, texts), b"\xff "])[:-1] == expected


@pytest.mark.parametrize("scale", [0, 2, 10, 18])
def test_a_decimal_is_the_integer_that_it_equals(scale):
    values = pa.array(map(decimal.Decimal, [0, 7, -3]), pa.decimal128(38, scale))
    assert encoded("x", values) == [[0], [7], [-3]]


def test_features_that_were_saved_without_rules_keep_the_first():
    new = Features([Bag("x", delimiter=","), "z"])
    old = Features.from_json({key: value for key, value in new.to_json().items() if key != "id_rules"})
    assert old == dataclasses.replace(new, id_rules=1) == Features.from_json(old.to_json())
    assert Features.from_json(new.to_json()) == new
    assert old.encode(old.tabulate({"x": "[1, 2]", "z": " a"}), labelled=False).to_pylist() == [
        {"x": [id_of("[1"), id_of("2]")], "z": [id_of(" a")]}
    ]
