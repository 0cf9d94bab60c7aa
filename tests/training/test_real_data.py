"""The quality that the defaults reach, for one seed. docs/training.md has the means of three."""

import pyarrow as pa
import pytest

import monolith_torch as mt
from tests.cli.commands import train


@pytest.mark.slow
def test_movielens_with_a_random_split(real_data, tmp_path):
    metrics = train(
        tmp_path,
        "data=movielens",
        f"data.path={real_data}/ml-1m.zip",
        "schedule.split=random",
        "schedule.epochs=3",
    )
    assert metrics["examples"] == 3 * 800_167
    assert metrics["test"]["auc"] >= 0.802
    trained_on = pa.concat_tables(mt.data.movielens(real_data / "ml-1m.zip").split_randomly(0.8)[0].raw())
    tables = mt.load(tmp_path).model.tables
    for name in ("user_id", "movie_id"):
        assert tables[name].ids().tolist() == sorted(map(int, trained_on[name].unique().to_pylist()))


@pytest.mark.slow
def test_movielens_online_beats_frozen(real_data, tmp_path):
    online = train(tmp_path, "data=movielens", f"data.path={real_data}/ml-1m.zip", "schedule=replay")[
        "online"
    ]
    assert online["auc"] >= max(0.762, online["frozen_auc"] + 0.012)


def test_criteo(real_data, tmp_path):
    metrics = train(tmp_path, "data=criteo", f"data.path={real_data}/criteo/mixed-25k.txt.gz")
    assert metrics["test"]["auc"] >= 0.745
