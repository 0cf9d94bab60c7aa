import numpy as np
import pyarrow as pa
import pytest

from monolith_torch.data import sorting


@pytest.mark.parametrize("table_bytes", [1, 1e9])
@pytest.mark.parametrize("distinct", [1, 5, 1000])
def test_ties_follow_a_column_however_many_merges_it_takes(monkeypatch, tmp_path, table_bytes, distinct):
    monkeypatch.setattr(sorting, "_PIECES_A_RUN", 4)
    rng = np.random.default_rng(0)
    keys, names = rng.integers(0, distinct, 800).astype(float), rng.choice(["b", "a", "ab", "é", "😀"], 800)
    table = pa.table({"row": np.arange(800), "name": names})
    keyed = [(table.slice(start, 20), keys[start : start + 20]) for start in range(0, 800, 20)]
    tables = list(sorting.sort(keyed, table_bytes, tmp_path, ties="name"))
    assert pa.concat_tables(tables)["row"].to_pylist() == sorted(
        range(800), key=lambda n: (keys[n], names[n])
    )
    assert table_bytes > 1 or max(map(len, tables)) <= 40
