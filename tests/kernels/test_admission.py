import numpy as np
import pytest

from tests.table.stores import held, make_store, train


@pytest.mark.parametrize("threshold", [2, 3, 15, 16, 255, 256, 70_000])
def test_an_id_is_admitted_at_exactly_the_threshold(threshold):
    store = make_store(min_count=threshold)
    train(store, [7] * (threshold // 2) + [8] * threshold)
    train(store, [7] * (threshold - 1 - threshold // 2))
    assert held(store) == {8}
    train(store, [7])
    assert held(store) == {7, 8}


def test_counts_follow_exact_ones_while_the_sketch_is_roomy():
    store, random, seen = make_store(min_count=5), np.random.default_rng(0), np.zeros(4000, int)
    for _ in range(20):
        ids = random.integers(0, 4000, 1000)
        train(store, ids << 32)
        seen += np.bincount(ids, minlength=4000)
        assert held(store) == set((np.flatnonzero(seen >= 5) << 32).tolist())


@pytest.mark.parametrize(("threshold", "occurrences"), [(2, 1), (3, 1), (100, 10)])
def test_an_endless_stream_does_not_saturate_the_sketch(threshold, occurrences):
    store, sizes = make_store(min_count=threshold, sketch_bytes=1 << 14), []
    for start in range(0, 200_000, 2000):  # six times as many ids as there are counters
        train(store, np.arange(start, start + 2000).repeat(occurrences))
        sizes.append(len(held(store)))
    assert sizes[-1] - sizes[-51] < 0.002 * 100_000
    train(store, [-5] * threshold)
    assert -5 in held(store)


def test_probability_is_for_each_occurrence():
    store = make_store(admit_probability=0.1)
    train(store, np.concatenate([np.arange(20_000), np.arange(20_000, 40_000).repeat(5)]))
    ids = store.ids("t")
    assert (ids < 20_000).mean() * len(ids) == pytest.approx(2000, rel=0.08)
    assert (ids >= 20_000).mean() * len(ids) == pytest.approx(20_000 * (1 - 0.9**5), rel=0.04)


def test_a_refused_id_draws_again_at_the_next_step_and_a_run_repeats():
    stores = [make_store(admit_probability=0.5, seed=seed) for seed in (0, 0, 1)]
    for store in stores * 2:
        train(store, np.arange(8000))
    assert len(held(stores[0])) == pytest.approx(6000, rel=0.03)
    assert held(stores[0]) == held(stores[1]) != held(stores[2])


def test_count_and_probability_together():
    store = make_store(min_count=2, admit_probability=0.5)
    train(store, np.arange(8000))
    assert held(store) == set()
    train(store, np.arange(8000))
    stats = store.stats(["t"])["t"]
    assert stats["rows"] == stats["admitted"] == pytest.approx(4000, rel=0.05)
    assert stats["refused"] == 16_000 - stats["rows"]


def test_occurrences_short_of_the_threshold_draw_no_lots():
    store = make_store(min_count=5, admit_probability=0.1)
    train(store, np.arange(20_000).repeat(5))
    assert len(held(store)) == pytest.approx(2000, rel=0.08)
