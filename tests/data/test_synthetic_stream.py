import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

from monolith_torch import data
from monolith_torch.errors import InputError
from tests.data.examples import examples


@pytest.fixture(scope="module")
def log():
    return pa.concat_tables(data.synthetic(140_000, seed=3).raw()).to_pandas()


def test_a_seed_fixes_the_stream():
    first, again, other = (data.synthetic(500, seed=seed) for seed in (1, 1, 2))
    assert examples(first) == examples(again) != examples(other)
    assert first.fingerprint == again.fingerprint != other.fingerprint
    assert "synthetic" in first.name
    assert first.in_time_order() is first


def test_clicks_follow_the_worlds_probabilities(log):
    truth = data.World(seed=3).click_probability(log.user_id, log.item_id, log.timestamp)
    for _, tenth in log.assign(truth=truth).groupby(np.argsort(np.argsort(truth)) * 10 // len(log)):
        assert tenth.click.mean() == pytest.approx(tenth.truth.mean(), abs=0.015)
    assert roc_auc_score(log.click, truth) > 0.8


def test_ids_are_long_tailed_and_items_keep_arriving(log):
    counts = log.user_id.value_counts()
    assert counts[: len(counts) // 20].sum() > 0.4 * len(log)
    assert (counts == 1).mean() > 0.2
    assert (log.item_id[100_000:] > log.item_id[:100_000].max()).mean() > 0.2
    assert (log.item_id < data.World(seed=3).item_count(log.timestamp)).all()


def test_tastes_drift_so_that_even_a_perfect_frozen_model_falls_behind(log):
    world, late = data.World(seed=3), log[-10_000:]
    now = world.click_probability(late.user_id, late.item_id, late.timestamp)
    frozen = world.click_probability(late.user_id, late.item_id, log.timestamp[100_000])
    assert roc_auc_score(late.click, now) > roc_auc_score(late.click, frozen) + 0.015


def test_one_user_is_scored_against_many_items():
    world = data.World()
    together = world.click_probability(5, [9, 2, 9], world.start)
    assert together.tolist() == pytest.approx([world.click_probability(5, n, world.start) for n in (9, 2, 9)])


@pytest.mark.parametrize(("rows", "message"), [(1e6, "rows=1000000.0 must be an integer"), (0, "above 0")])
def test_a_bad_number_of_rows_is_named(rows, message):
    with pytest.raises(InputError, match=message):
        data.synthetic(rows)
