from pathlib import Path

import numpy as np
import pytest

from monolith_torch.checkpoint.snapshots import require_snapshot
from monolith_torch.table.change import ShardState
from tests.table.stores import held, make_store, train


@pytest.mark.parametrize("threshold", [2, 3, 15, 16, 255, 256, 70_000, 300_000])
def test_an_id_is_admitted_at_exactly_the_threshold(threshold):
    store = make_store(min_count=threshold)
    train(store, [7] * (threshold // 2) + [8] * threshold)
    train(store, [7] * (threshold - 1 - threshold // 2))
    assert held(store) == {8}
    train(store, [7])
    assert held(store) == {7, 8}


def test_counts_follow_exact_ones():
    store, random, seen = make_store(min_count=5), np.random.default_rng(0), np.zeros(4000, int)
    for _ in range(20):
        ids = random.integers(0, 4000, 1000)
        train(store, ids << 32)
        seen += np.bincount(ids, minlength=4000)
        assert held(store) == set((np.flatnonzero(seen >= 5) << 32).tolist())


def counting_bytes(store):
    return store.tables["t"].counts.nbytes


@pytest.mark.parametrize(
    ("ids", "threshold", "visits"),
    [(600_000, 2, 2), (300_000, 5, 5), pytest.param(4_000_000, 2, 5, marks=pytest.mark.slow)],
)
def test_many_ids_get_their_rows_and_those_that_come_once_do_not(ids, threshold, visits):
    store = make_store(dim=1, min_count=threshold)
    stream = np.concatenate([np.arange(ids).repeat(visits), -1 - np.arange(ids)])
    for batch in np.array_split(np.random.default_rng(0).permutation(stream), 100):
        train(store, batch)
    admitted = store.ids("t")
    assert (admitted >= 0).sum() > 0.9999 * ids and (admitted < 0).sum() < 0.0001 * ids


@pytest.mark.parametrize("threshold", [2, 20])
def test_memory_follows_the_ids_that_wait(threshold):
    store = make_store(min_count=threshold)
    for stop in range(500, 200_001, 500):
        train(store, np.arange(stop - 500, stop))
        assert 5 * stop < counting_bytes(store) < 8 * stop + 100
    assert store.stats(["t"])["t"]["bytes"] < make_store().stats(["t"])["t"]["bytes"] + 8 * stop


@pytest.mark.parametrize(("threshold", "batch"), [(2, 100), (3, 100), (100, 100), (2, 20_000)])
def test_an_endless_stream_stays_within_the_bound_and_admits_nobody(threshold, batch):
    store = make_store(min_count=threshold, sketch_bytes=1 << 16)
    for start in range(0, 60_000, batch):
        train(store, np.arange(start, start + batch))
        assert counting_bytes(store) <= 1 << 16
    assert not held(store)
    train(store, [-5] * (threshold - 1))
    train(store, [-5])
    assert held(store) == {-5}


def test_at_the_bound_the_ids_unseen_for_longest_are_forgotten():
    store, regular = make_store(min_count=30, sketch_bytes=1 << 16), -1
    for start in range(0, 60_000, 100):
        train(store, [*range(start, start + 100), *[regular] * (start % 2000 == 0)])
    recent = range(60_000 - (1 << 16) // 11, 60_000)
    for ids in [*np.array_split(recent, 60), np.arange(100)]:
        train(store, ids.repeat(29))
    assert held(store) == {regular, *recent}


def test_the_counts_in_a_count_min_sketch_of_format_1_go_on_until_it_has_faded():
    snapshot = require_snapshot(Path(__file__).parents[1] / "saved/format_1/run")
    records = [item for item in snapshot.rows[-1].read(snapshot.folder) if isinstance(item, ShardState)]
    stored = ShardState(**vars(next(item for item in records if item.table == "user_id")) | {"table": "t"})

    def opened(**options):
        (store := make_store(min_count=2, **options)).load([stored])
        (copy := make_store(min_count=2, **options)).load(store.export("t"))
        return copy

    def is_admitted_at_once(id_, **options):
        train(store := opened(**options), [id_])
        return id_ in held(store)

    # At its own size the sketch goes on as it was, which tests/saved pins.
    counted = [id_ for id_ in range(60) if is_admitted_at_once(id_, sketch_bytes=256)]
    assert 5 < len(counted) <= 30
    assert [id_ for id_ in range(60) if is_admitted_at_once(id_)] == counted
    store = opened()
    for _ in range(2):
        train(store, np.arange(1000, 9000))
    assert len(held(store)) == 8000 and not store.tables["t"].sketch.size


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
