import numpy as np
import pytest

from monolith_torch.table.change import shard_of
from monolith_torch.table.config import Segment, TableConfig
from monolith_torch.table.memory.storage import draw_first_values

IDS = np.arange(20_000)


def test_each_segment_draws_from_its_own_initializer():
    kinds = ["normal", "uniform", "constant", "zeros"]
    config = TableConfig("t", segments=[Segment(kind, 5, init=kind, init_scale=0.2) for kind in kinds])
    normal, uniform, constant, zeros = np.split(draw_first_values(config, IDS), 4, axis=1)
    assert np.quantile(normal, [0.0228, 0.1587, 0.5, 0.8413]) == pytest.approx(
        [-0.4, -0.2, 0, 0.2], abs=0.006
    )
    assert np.quantile(uniform, [0, 0.25, 0.5, 1]) == pytest.approx([-0.2, -0.1, 0, 0.2], abs=0.003)
    assert (constant == np.float32(0.2)).all()
    assert not zeros.any()


def test_columns_and_neighbouring_ids_are_uncorrelated():
    rows = draw_first_values(TableConfig("t", 40), IDS)
    correlations = np.corrcoef(np.hstack([rows[1:], rows[:-1]]).T)
    assert np.abs(correlations - np.eye(80)).max() < 0.04


def test_a_first_value_depends_on_seed_table_and_id_alone():
    rows = draw_first_values(TableConfig("t", 4), IDS)
    assert (draw_first_values(TableConfig("t", 4, max_rows=5), IDS[::-1].copy()) == rows[::-1]).all()
    for other in (TableConfig("t", 4, seed=1), TableConfig("u", 4)):
        assert (draw_first_values(other, IDS) != rows).mean() > 0.99


@pytest.mark.parametrize("stride", [1, 6, 2**32])
def test_shards_are_even_whatever_the_pattern_of_ids(stride):
    assert np.bincount(shard_of(IDS * stride, 3)) == pytest.approx([len(IDS) / 3] * 3, rel=0.04)
