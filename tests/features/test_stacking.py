"""Columns that are read alike are encoded as one, which must give what each gives alone."""

import numpy as np
import pyarrow as pa
import pytest

from monolith_torch.features import BadValueError, Features, Number, encoded

ROWS = 300


def table_and_features():
    random = np.random.default_rng(0)

    def column(values):
        whole = pa.array(values, mask=random.random(len(values)) < 0.2)
        return pa.chunked_array([whole[7:100], whole[100:100], whole[100:]])

    def drawn(draw):
        return [column(draw(ROWS + 7)) for _ in range(5)]

    ids = drawn(lambda size: random.choice(["", "7", "-3", "07", "a9f0c2d1", "x" * 40], size))
    ids += drawn(lambda size: random.integers(-(2**62), 2**62, size))
    ids += drawn(lambda size: random.integers(9, size=size).astype(float))
    numbers = drawn(lambda size: random.normal(0, 1e4, size)) + drawn(
        lambda size: random.integers(99, size=size)
    )
    settings = [{}, {"transform": "log1p"}, {"transform": "log1p", "center": 2.0, "scale": 3.0}]
    raw = {f"id{at}": each for at, each in enumerate(ids)} | {
        f"n{at}": each for at, each in enumerate(numbers)
    }
    specs = [Number(f"n{at}_{how}", f"n{at}", **settings[how]) for at in range(10) for how in range(3)]
    cross = {"kind": "cross", "name": "both", "of": ["id1", "id7"]}
    return pa.table(raw), Features([*(f"id{at}" for at in range(15)), cross], specs)


@pytest.mark.parametrize("rows", [1, ROWS])
@pytest.mark.parametrize("columns_a_stack", [2, 3, 100])
def test_it_equals_encoding_each_column_alone(rows, columns_a_stack, monkeypatch):
    raw, features = table_and_features()
    monkeypatch.setattr(encoded, "_STACKED_VALUES", 0)
    alone = features.encode(raw[:rows], labelled=False)
    monkeypatch.setattr(encoded, "_STACKED_VALUES", rows * columns_a_stack)
    stacked = features.encode(raw[:rows], labelled=False)
    stacked.validate(full=True)
    assert stacked.equals(alone) and encoded.checksum(stacked) == encoded.checksum(alone)


@pytest.mark.parametrize(("name", "bad"), [("id12", 0.5), ("n3", 1e300)])
def test_a_bad_value_is_found_in_its_own_column_and_row(name, bad):
    raw, features = table_and_features()
    raw = raw.drop_columns(name).append_column(name, [[1.0] * 40 + [bad] + [1.0] * (ROWS - 41)])
    with pytest.raises(BadValueError, match=f"row 41, column '{name}'"):
        features.encode(raw, labelled=False)
