import pyarrow as pa
import pytest

from monolith_torch.features import Bag, Features
from monolith_torch.streaming.inferred_schema import MOST_COLUMNS, InferredSchema


def tabulate(records):
    columns = InferredSchema()
    columns.observe(records)
    return columns.tabulate(records)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1, None, -(2**63) + 1], pa.int64()),
        ([1, 2.0], pa.float64()),
        ([2**53 + 1, 2.0], pa.string()),
        ([2**64 - 1, -(2**63)], pa.string()),
        (["0196", 196, 196.0, True], pa.string()),
        ([True, None], pa.bool_()),
        ([None], pa.string()),
        ([[1, 2], [], None], pa.list_(pa.int64())),
        ([[2**64 - 1, "a"], [], [None, 3]], pa.list_(pa.string())),
    ],
)
def test_a_column_gives_the_ids_that_its_records_give(values, kind):
    records, features = [{"x": value} for value in values], Features(ids=[Bag("x")])
    table, misfits = tabulate(records)
    assert (table["x"].type, misfits) == (kind, {})
    assert features.encode(table, labelled=False) == features.encode(
        features.tabulate(records), labelled=False
    )


def test_nested_values_are_kept_as_json():
    assert tabulate([{"x": {"a": [1]}, "y": [[1]]}])[0].to_pylist() == [{"x": '{"a":[1]}', "y": ["[1]"]}]


def test_a_record_of_another_shape_does_not_spoil_the_rest():
    crowd = {f"made up {n}": n for n in range(MOST_COLUMNS)}
    table, misfits = tabulate([crowd, {"x": [1]}, {"x": 2}, {"x": 3}])
    assert table["x"].to_pylist() == [2, 3]
    assert list(misfits) == [0, 1]
