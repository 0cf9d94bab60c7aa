import datetime
import subprocess
import sys

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monolith_torch.features import BadValueError, Bag, Features, Statistic
from monolith_torch.features.batch import Batch

FEATURES = Features(
    ids=["user", Bag("tags")],
    numbers=["price"],
    labels=["click"],
    timestamp="ts",
    statistics=[Statistic("sales", key="user", kind="sum", of="paid")],
)
GOOD = {"user": 7, "tags": [1, 2], "price": 1.5, "click": 1, "ts": 1_700_000_000, "paid": 3}


def encode(*changes):
    return FEATURES.encode(FEATURES.tabulate([GOOD | change for change in changes]))


def test_the_encoded_columns():
    assert encode({}, {"user": None, "paid": None, "click": "FALSE", "negative_rate": 0.25}).to_pydict() == {
        "user": [[7], []],
        "tags": [[1, 2], [1, 2]],
        "price": [1.5, 1.5],
        "click": [1, 0],
        "ts": [1.7e9, 1.7e9],
        "amount:paid": [3, 0],
        "negative_rate": [1, 0.25],
        "label_delay": [0, 0],
    }


def test_every_spelling_of_a_time_is_the_same_second():
    utc = datetime.datetime(2023, 11, 14, 22, 13, 20)
    times = [1.7e9, "1700000000", 17 * 10**11, 17 * 10**14, 17 * 10**17, utc]
    times += ["2023-11-14T22:13:20Z", " 2023-11-14 22:13:20", "2023-11-14T23:13:20.000+01:00"]
    assert encode(*({"ts": time} for time in times))["ts"].to_pylist() == [1.7e9] * len(times)
    raw = FEATURES.tabulate([GOOD]).drop_columns("ts")
    for column in (
        pa.array([utc], pa.timestamp("ns")),
        pa.array([17 * 10**11], pa.timestamp("ms", "+09:00")),
    ):
        assert FEATURES.encode(raw.append_column("ts", column))["ts"].to_pylist() == [1.7e9]


@pytest.mark.parametrize(
    ("column", "value"),
    [
        *[("click", value) for value in (2, -1, 0.5, None, "yes please")],
        *[("price", value) for value in ("1,5", "inf", 1e39, [1], "{0}")],
        *[("ts", value) for value in (None, "01/02/2024", "now", "2024-13-01", float("inf"))],
        *[("negative_rate", value) for value in (0, 1.5, "x")],
        ("user", "\ud800"),
    ],
)
def test_a_bad_value_names_its_column_and_the_first_bad_row(column, value):
    with pytest.raises(BadValueError) as caught:
        encode({}, {column: value}, {"user": 0.5})
    assert (caught.value.column, caught.value.row) == (column, 1)
    assert "\n" not in str(caught.value)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("01.|a ", max_size=4),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(st.just("k"), values),
    max_leaves=3,
)


@given(st.lists(st.dictionaries(st.sampled_from(list(GOOD)), json_values, max_size=2), max_size=12))
def test_a_record_fares_the_same_alone_as_in_any_batch(changes):
    records = [GOOD | change for change in changes]
    encoded, reasons = FEATURES.encode_valid(FEATURES.tabulate(records))
    alone = [FEATURES.encode_valid(FEATURES.tabulate([record])) for record in records]
    assert list(reasons) == [row for row, (_, bad) in enumerate(alone) if bad]
    assert encoded.to_pylist() == [row for table, _ in alone for row in table.to_pylist()]


def test_a_stream_may_lack_a_feature_but_not_a_label():
    encoded, reasons = FEATURES.encode_valid(FEATURES.tabulate([{"click": 1, "ts": 5}, {"ts": 5}]))
    assert encoded["user"].to_pylist() == [[]]
    assert list(reasons) == [1]
    assert "'click'" in reasons[1]


def test_a_batch_from_sliced_and_chunked_examples():
    examples = encode({"user": 1}, {"user": None, "price": 2}, {"tags": [9], "click": 0})
    batch = Batch.from_arrow(FEATURES, pa.concat_tables([examples.slice(2), examples.slice(1, 1)]))
    assert len(batch) == 2
    bags = {name: (bags.ids.tolist(), bags.offsets.tolist()) for name, bags in batch.ids.items()}
    assert bags == {"user": ([7], [0, 1, 1]), "tags": ([9, 1, 2], [0, 1, 3])}
    assert batch.numbers.tolist() == [[1.5], [2]]
    assert batch.labels.tolist() == [[0], [1]]
    assert batch.amounts["paid"].tolist() == [3, 3]
    assert batch.timestamps.tolist() == [1.7e9] * 2
    moved = batch.to("meta")
    assert (moved.labels.device.type, moved.ids["user"].ids.device.type) == ("meta", "cpu")
    assert Batch.from_arrow(FEATURES, examples.slice(2)).ids["tags"].offsets.tolist() == [0, 1]
    assert len(Batch.from_arrow(FEATURES, pa.Table.from_batches([], examples.schema))) == 0


def test_a_batch_without_labels():
    batch = Batch.from_arrow(FEATURES, FEATURES.encode(FEATURES.tabulate([GOOD]), labelled=False))
    assert (batch.labels, batch.negative_rates, batch.timestamps, batch.amounts) == (None, None, None, {})


def test_features_and_data_import_nothing_heavy():
    code = "import sys, monolith_torch.data; print({'torch', 'kafka', 'numba', 'duckdb'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
