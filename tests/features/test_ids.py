import datetime
import decimal
import re
import unicodedata
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import xxhash
from hypothesis import example, given
from hypothesis import strategies as st

from monolith_torch.errors import InputError
from monolith_torch.features import BadValueError, Bag, Features

FEATURES = Features(ids=["x"])


def id_of(text):
    """The rule, said slowly."""
    value = int(text.partition(".")[0]) if re.fullmatch(r"-?(0|[1-9][0-9]*)(\.0+)?", text) else None
    if value is None or not -(2**63) <= value < 2**64:
        value = xxhash.xxh64_intdigest(text.encode())
    return (value + 2**63) % 2**64 - 2**63


def tidied(text):
    text = text.translate(str.maketrans("\u00a0\u202f\u2018\u2019\u201c\u201d\u2013\u2014", "  ''\"\"--"))
    has_parts = any(unicodedata.category(c)[0] == "M" or "\u1161" <= c <= "\u11c2" for c in text)
    return unicodedata.normalize("NFC", text.strip()) if has_parts else text.strip()


def ids(data, features=FEATURES):
    return features.encode(features.tabulate(data), labelled=False)["x"].to_pylist()


@given(
    st.lists(st.text(max_size=100) | st.text("-0129.", max_size=22) | st.integers(-(2**65), 2**65).map(str))
)
@example([str(edge + step) for edge in (-(2**63), 0, 2**63, 2**64) for step in range(-5, 6)])
@example(["196", "196.0", "196.", "0196", "68e10000", "NA", "-", "+1", " 1", "1.50", "12345678a", "1" * 30])
@example(["Bob\u2019s\u00a0\u201cbar\u201d \u2013 2", "\u2013" + "5"])
@example(["é" * length + "x" * odd for length in range(50) for odd in (0, 1)])
def test_text_is_an_integer_or_its_xxh64(texts):
    first_rules = Features(ids=["x"], id_rules=1)
    assert ids({"x": texts}, first_rules) == [[id_of(text)] if text else [] for text in texts]
    assert ids({"x": texts}) == ids({"x": list(map(tidied, texts))}, first_rules)


def test_the_stored_hashes_never_change():
    features = Features(ids=["x", {"kind": "cross", "name": "xy", "of": ["x", "y"]}])
    encoded = features.encode(pa.table({"x": ["7", "a"], "y": [1, None]}), labelled=False)
    assert encoded.to_pydict() == {"x": [[7], [-3292477735350538661]], "xy": [[370462283941081367], []]}


@pytest.mark.parametrize(
    "column",
    [
        [196, None],
        ["196", ""],
        ["196.0", None],
        [196.0, float("nan")],
        [np.int16(196), pd.NA],
        [b"196", None],
        np.array([196, np.nan], np.float32),
        np.array(["196", ""]),
        torch.tensor([196, torch.nan]),
        pd.Series([196, None], dtype="UInt8"),
        pd.Series(["196", None], dtype="category"),
        pa.array([decimal.Decimal("196.00"), None]),
        pa.array(["196", None], pa.string_view()),
        pa.array(["x", "196", None], pa.large_string())[1:],
        pa.chunked_array([[196], [], [None]], pa.int32()),
    ],
    ids=lambda column: type(column).__name__,
)
def test_an_integer_is_the_same_id_however_it_arrives(column):
    assert ids({"x": column}) == [[196], []]


def test_large_ids_survive_missing_and_mixed_neighbours():
    values = [2**64 - 1, None, 2**53 + 1, -5, "0196", 3.0, 2**64]
    expected = [[-1], [], [2**53 + 1], [-5], [id_of("0196")], [3], [id_of(str(2**64))]]
    assert ids({"x": values}) == ids([{"x": value} for value in values]) == expected
    assert ids(pd.DataFrame({"x": values}, dtype=object)) == expected
    assert ids({"x": np.array([2**64 - 1], np.uint64)}) == [[-1]]


@pytest.mark.parametrize("value", [uuid.UUID(int=5), datetime.date(2024, 1, 31), True])
def test_other_types_are_their_text(value):
    column = pa.array([value.bytes], pa.uuid()) if isinstance(value, uuid.UUID) else pa.array([value])
    assert ids({"x": [value]}) == ids({"x": column}) == [[id_of(str(value).lower())]]


@pytest.mark.parametrize(
    "column",
    [
        [1.0, 1.5],
        [1, 1.5],
        ["a", 2.0**53],
        [1.0, float("inf")],
        np.array([1, 2**24], np.float32),
        [1, [2]],
        [1, {}],
    ],
)
def test_what_is_not_exactly_one_id_is_refused_by_row(column):
    with pytest.raises(BadValueError, match="row 2, column 'x'") as caught:
        ids({"x": column})
    assert (caught.value.column, caught.value.row) == ("x", 1)


def test_scalars_and_a_lone_bag_stand_for_every_row():
    features = Features(ids=["x", Bag("seen"), "item"])
    raw = features.tabulate({"x": np.int64(7), "seen": [[1, 2]], "item": range(3), "other": [0]})
    assert features.encode(raw, labelled=False).to_pydict() == {
        "x": [[7]] * 3,
        "seen": [[1, 2]] * 3,
        "item": [[0], [1], [2]],
    }
    assert ids({"x": "abc"}) == [[id_of("abc")]]
    assert len(features.tabulate({"x": 7, "seen": "1", "item": []})) == 0


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": [1], "y": [1, 2]}, "differ in length"),
        ([{"x": 1, "y": 1}, 5], "row 2 is 5"),
        ([{"x": 1}], "no column 'y'"),
        ("x,y", "expected a table"),
    ],
)
def test_shapes_that_are_no_table_are_refused(data, message):
    with pytest.raises(InputError, match=message):
        ids(data, Features(ids=["x", "y"]))
