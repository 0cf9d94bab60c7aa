import hashlib
import itertools
import json
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monolith_torch.errors import InputError
from monolith_torch.features import (
    BadValueError,
    Bag,
    Buckets,
    Cross,
    Features,
    LogBuckets,
    Lookup,
    Number,
    QuantileBuckets,
    Sequence,
    Statistic,
)
from tests.features.test_ids import id_of

MOVIES = pd.DataFrame(
    {"Movie Id": [50, 7, None, 9], "genres": ["1|2", "3", "4", None], "year": [1977, 1995, 0, 1]}
)


def last(*specs, **columns):
    features = Features(ids=specs)
    return features.encode(features.tabulate(columns), labelled=False)[features.id_names[-1]].to_pylist()


def test_bags_are_lists_or_delimited_text():
    expected = [[1, id_of("b")], [], [3], [1, 1]]
    assert last(Bag("x"), x=["1| b", None, "|3|", "1|1"]) == expected
    assert last(Bag("x", delimiter="::"), x=["1::b", "", "3", "1::1"]) == expected
    assert last(Bag("x"), x=[[1, "b"], None, 3, "1|1"]) == expected
    assert last(Bag("x"), x=pa.array([["9"], ["1", "b"], None, [None, "3"], ["1", "1"]])[1:]) == expected
    assert last(Bag("x"), x=np.array([[1, 2], [3, 4]])) == [[1, 2], [3, 4]]
    assert last(Bag("x"), x=[["a|b"]]) == [[id_of("a|b")]]


def test_a_bad_id_in_a_bag_names_the_row_of_the_bag():
    with pytest.raises(BadValueError, match="row 3"):
        last(Bag("x"), x=[[1.0, 2.0], [], [3.0, 3.5]])


def test_a_sequence_keeps_its_latest_ids_in_order():
    assert last(Sequence("x", length=2), x=["5|3|4", None, "1"]) == [[3, 4], [], [1]]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [8, -3, 0, 0]),
        ({"transform": "log1p"}, [math.log(9), -math.log(4), 0, 0]),
        ({"transform": "sqrt"}, [8**0.5, -(3**0.5), 0, 0]),
        ({"center": 2, "scale": 2}, [3, -2.5, 0, 0]),
    ],
)
def test_numbers_are_transformed_and_zero_where_missing(settings, expected):
    raw = pa.table({"x": ["8.0", " -3 ", None, "N/A"]})
    encoded = Features(numbers=[Number("x", **settings)]).encode(raw, labelled=False)["x"]
    assert encoded.type == pa.float32()
    assert encoded.to_pylist() == pytest.approx(expected)


def test_buckets():
    assert last(Buckets("x", boundaries=[18, 65]), x=[17, 18, None, 70]) == [[0], [1], [], [2]]
    assert last(LogBuckets("x"), x=[0, 1, 2, 3, 6, 7, -3, None]) == [[0], [1], [1], [2], [2], [3], [-2], []]
    assert last(LogBuckets("x", base=10), x=[998, 999]) == [[2], [3]]


def test_quantile_buckets_are_equally_full_and_give_a_common_value_its_own():
    values = np.random.default_rng(0).lognormal(size=1000)
    spec = QuantileBuckets("x", count=4)
    assert np.bincount(np.ravel(last(spec.fitted(values), x=values))).tolist() == [250] * 4
    assert spec.fitted(np.array([0] * 90 + [5] * 10 + [np.nan])).boundaries == (5,)
    with pytest.raises(InputError, match="not fitted"):
        last(spec, x=[1])


@given(st.lists(st.tuples(*[st.lists(st.integers(0, 3), max_size=3)] * 3), min_size=2, max_size=8))
def test_a_cross_has_one_id_for_each_ordered_combination(rows):
    columns = dict(zip("abc", map(list, zip(*rows, strict=True)), strict=True))
    crossed = last(*map(Bag, "abc"), Cross("abc", ["a", "b", "c"]), **columns)
    pairs = {
        pair
        for row, ids in zip(rows, crossed, strict=True)
        for pair in zip(itertools.product(*row), ids, strict=True)
    }
    assert len(pairs) == len({values for values, _ in pairs}) == len({id_ for _, id_ in pairs})


def test_a_cross_of_huge_bags_is_refused_before_it_is_made():
    with pytest.raises(BadValueError, match=r"row 2.*10000000000 ids"):
        last(Bag("a"), Cross("aa", ["a", "a"]), a=[[1], list(range(100_000))])


def test_lookups_follow_single_keys_and_bags_of_keys():
    genres = Lookup("genres", key="movie_id", value=Bag("genres")).filled(MOVIES)
    assert last(genres, movie_id=["7", 50, 8, None, 9, 99]) == [[3], [1, 2], [], [], [], []]
    era = Lookup("era", key="seen", table_key="movie_id", value=Buckets("year", boundaries=[1990]))
    assert last(Bag("seen"), era.filled(MOVIES), seen=["7|8|50", ""]) == [[1, 0], []]


def test_a_side_table_may_not_repeat_a_key():
    with pytest.raises(BadValueError, match=r"row 3.*earlier row"):
        Lookup("v", key="k").filled({"k": [1, 2, "1.0"], "v": [1, 2, 3]})


def test_a_side_table_of_format_1_is_found_under_its_key():
    features = Features(ids=[Lookup("genres", key="movie_id", value=Bag("genres")).filled(MOVIES)])
    plain, arrays = features.to_json(), features.arrays()
    digest = hashlib.sha256(
        b"/".join(arrays[f"genres.{part}"].tobytes() for part in ("keys", "ids", "offsets"))
    )
    del plain["ids"][0]["contents"]
    plain["ids"][0]["table"] = digest.hexdigest()
    assert Features.from_json(plain, arrays) == features


def test_every_spec_survives_json():
    features = Features(
        ids=[
            "user",
            {"kind": "sequence", "name": "seen", "length": 3},
            {"kind": "log_buckets", "name": "size", "column": "price"},
            QuantileBuckets("band", "price").fitted(np.arange(100.0)),
            Lookup("genres", key="movie_id", value=Bag("genres")).filled(MOVIES),
            {"kind": "cross", "of": ["user", "genres"]},
        ],
        numbers=[{"name": "price", "transform": "log1p"}],
        labels=["click"],
        timestamp="ts",
        statistics=[
            Statistic("ctr", key="user"),
            {"kind": "sum", "name": "spent", "key": "user", "of": "paid"},
        ],
    )
    plain = json.loads(json.dumps(features.to_json()))
    restored = Features.from_json(plain, features.arrays())
    assert restored == features
    assert hash(restored) == hash(features)
    assert restored.id_names == ("user", "seen", "size", "band", "genres", "user_x_genres")
    assert restored.columns == ("user", "seen", "price", "movie_id")
    assert restored.statistics[0].of == "click"
    raw = pa.table({"user": [1], "seen": ["1|2"], "price": [33], "movie_id": [50]})
    assert restored.encode(raw, labelled=False) == features.encode(raw, labelled=False)
    with pytest.raises(InputError, match="side table is missing"):
        Features.from_json(plain)


@pytest.mark.parametrize(
    ("plain", "message"),
    [
        ({"labels": ["y"]}, "no features"),
        ({"format": 2}, "format 2"),
        ({"idz": ["a"]}, "no setting 'idz'"),
        ({"ids": ["a"], "numbers": ["a"]}, "'a' is taken twice"),
        ({"ids": [{"name": "a", "column": "y"}], "labels": ["y"]}, "leak the label"),
        ({"ids": [{"kind": "bags", "name": "a"}]}, "kind is one of"),
        ({"ids": [{"name": "a", "delimiter": ","}]}, "no setting 'delimiter'"),
        ({"ids": [{"kind": "buckets", "name": "a"}]}, "needs the setting 'boundaries'"),
        ({"ids": [{"kind": "buckets", "name": "a", "boundaries": [2, 1]}]}, "increasing"),
        ({"ids": [{"kind": "cross", "of": ["a"]}]}, "two or more"),
        ({"ids": [{"kind": "cross", "of": ["a", "b"]}, "a"]}, "listed after 'a'"),
        ({"numbers": [{"name": "a", "transform": "log"}]}, "log1p"),
        ({"ids": ["a"], "statistics": [{"name": "s", "key": "b"}]}, "its key 'b'"),
        ({"ids": ["a"], "statistics": [{"name": "s", "key": "a", "kind": "sum"}]}, "column to sum"),
    ],
)
def test_a_wrong_spec_says_what_is_wrong(plain, message):
    with pytest.raises(InputError, match=message):
        Features.from_json(plain)


def test_centering_keeps_the_precision_of_a_large_number():
    features = Features(numbers=[Number("x", center=1.7e9)])
    assert features.encode(pa.table({"x": [1_700_000_001]}), labelled=False)["x"].to_pylist() == [1]
