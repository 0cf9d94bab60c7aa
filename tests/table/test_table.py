"""Expiry, caps and the reuse of rows."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monolith_torch.errors import InputError
from monolith_torch.kernels import updates
from monolith_torch.kernels.layout import NO_CLOCK
from monolith_torch.kernels.rows.history import MAX_TIME
from monolith_torch.table.change import Change
from monolith_torch.table.config import Segment, TableConfig
from monolith_torch.table.eviction import LFU_HALF_LIFE
from tests.table.stores import batch_of, contents, held, make_store, push_for, train

STEPS = st.lists(st.tuples(st.booleans(), st.lists(st.integers(-60, 60), max_size=40)), max_size=25)


@pytest.mark.parametrize("policy", ["lru", "lfu"])
@given(cap=st.integers(1, 70), steps=STEPS)
def test_a_cap_evicts_as_a_plain_reference_does(policy, cap, steps):
    store, counts, last_used, evicted = make_store(max_rows=cap, eviction=policy), Counter(), {}, 0

    def rank(id_):
        return last_used[id_] + (policy == "lfu") * int(LFU_HALF_LIFE * math.log2(counts[id_])), id_

    for step, (also_removes, ids) in enumerate(steps):
        train(store, ids)
        counts.update(ids)
        last_used.update(dict.fromkeys(ids, step))
        for id_ in sorted(counts, key=rank)[: max(len(counts) - cap, 0)]:
            del counts[id_]
            evicted += 1
        if also_removes and ids:
            assert store.remove("t", np.array(ids[:1])) == (counts.pop(ids[0], None) is not None)
        assert held(store) == set(counts)
    assert store.stats(["t"])["t"]["evicted"] == evicted


def test_memory_is_flat_under_a_cap():
    store, sizes = make_store(max_rows=5000), []
    for start in range(0, 200_000, 1000):
        train(store, np.arange(start, start + 1000))
        sizes.append(store.stats(["t"])["t"]["bytes"])
    assert held(store) == set(range(195_000, 200_000))
    assert sizes[-1] < 1.02 * sizes[10]


def test_rows_expire_by_the_time_they_were_last_seen():
    store = make_store(expire_after="10s")
    train(store, [1, 2, 3], clock=0)
    train(store, [2], clock=5_000)
    train(store, [3], clock=9_000)
    train(store, [3], clock=1_000)  # a late record does not make a row older
    assert [store.expire(["t"], clock) for clock in (10_000, 10_001, 15_001, 19_000)] == [0, 1, 1, 0]
    assert held(store) == {3}
    assert store.stats(["t"])["t"]["expired"] == 2


@pytest.mark.parametrize("clock", [-MAX_TIME, -1, 0, 2**24 - 1, 1_700_000_000_123, MAX_TIME - 5000])
@pytest.mark.parametrize(("eviction", "extra_bytes"), [("lru", 20), ("lfu", 24)])
def test_a_time_is_kept_to_the_millisecond(clock, eviction, extra_bytes):
    store = make_store(expire_after=1, eviction=eviction)
    for _ in range(2):
        train(store, [1] * 3, clock=clock)
    assert contents(store, parts=["history"])[1] == [[clock, 2 << 24 | 6 * (eviction == "lfu")]]
    assert store.tables["t"].rows.shape[1] == 2 * 12 + extra_bytes
    assert [store.expire(["t"], clock + age) for age in (1000, 1001)] == [0, 1]


def test_a_cap_or_an_expiry_can_be_added_later():
    plain, strict = make_store(), make_store(max_rows=2, expire_after=1)
    for id_ in (3, 1, 4, 2):
        train(plain, [id_], clock=0)
    strict.load(plain.export("t"))
    assert held(strict) == {4, 2}
    assert [strict.expire(["t"], clock) for clock in (10**6, 10**6 + 1001)] == [0, 2]


@pytest.mark.parametrize("rules", [(updates.ADAM, updates.FTRL), (updates.SGD, updates.FTRL)])
def test_another_optimizer_rewrites_the_rows_in_place_and_keeps_the_rest(rules):
    store, ids = make_store(0, segments=[Segment("a", 5), Segment("b", 2)], expire_after=1), np.arange(90_000)
    parts = [np.random.default_rng(0).random((len(ids), width), np.float32) for width in (7, 9)]
    history = np.column_stack([ids, ids << 24])
    store.load(
        [Change("t", ids, parts[0], state=parts[1], rules=(updates.ADAGRAD, updates.FTRL), history=history)]
    )
    store.tables["t"].set_rules(rules)
    store.assign("t", np.array([-1]), np.ones((1, 7), np.float32), 5)
    weights, state, histories = (
        np.concatenate([getattr(each, part) for each in store.export("t") if isinstance(each, Change)])
        for part in ("weights", "state", "history")
    )
    assert (weights[:-1] == parts[0]).all() and (histories[:-1] == history).all()
    assert (state[:-1, -4:] == parts[1][:, -4:]).all() and not state[:, :-4].any() and not state[-1].any()


def test_rows_from_before_there_was_a_clock_start_to_age_at_the_first_sweep():
    store = make_store(expire_after=10)
    train(store, [1])
    assert [store.expire(["t"], clock) for clock in (NO_CLOCK, 10**12, 10**12 + 10_001)] == [0, 0, 1]


@pytest.mark.parametrize("newcomer", [1, 9])
@pytest.mark.parametrize("way", ["remove", "expire", "evict"])
def test_a_freed_row_keeps_nothing_of_its_last_owner(way, newcomer):
    options = {"min_count": 2, "expire_after": 1, "max_rows": 1, "eviction": "lfu"}
    store, fresh = make_store(**options), make_store(**options)
    train(store, [1] * 5, clock=7_000)
    if way == "evict":
        train(store, [2, 2], clock=7_000)
    assert store.expire(["t"], 9_000) if way == "expire" else store.remove("t", store.ids("t"))
    for each in (store, fresh):
        train(each, [newcomer], clock=5)
        assert held(each) == set()
        train(each, [newcomer], clock=5)
    (weights, state, (seen, usage)), expected = contents(store)[newcomer], contents(fresh)[newcomer]
    assert [weights, state, seen, usage & 0xFFFF] == [*expected[:2], 5, 1]


def test_removal_leaves_the_other_rows_whole():
    store = make_store(dim=19)
    for step in range(5):
        train(store, np.arange(step, 3000, step + 1), clock=step)
    before = contents(store)
    assert store.remove("t", np.array([*range(0, 3000, 3), 0, 2999, -4])) == 1001
    assert contents(store) == {id_: row for id_, row in before.items() if id_ % 3 and id_ != 2999}


def test_a_gradient_for_a_row_removed_since_the_pull_is_dropped():
    store = make_store()
    train(store, [1, 2])
    late = push_for(store, [1])
    store.remove("t", np.array([1]))
    before = contents(store)
    store.push([late])
    assert contents(store) == before


def test_two_pushes_that_both_missed_an_id_share_one_row():
    store, expected = make_store(), make_store()
    store.push([push_for(store, [1]), push_for(store, [1])])
    train(expected, [1])
    train(expected, [1])
    assert contents(store) == contents(expected)


def test_rows_survive_growth_from_small_pages_to_huge_ones():
    store, ids = make_store(dim=16), np.arange(150_000) << 20
    weights = np.random.default_rng(0).random((len(ids), 16), np.float32)
    for start in range(0, len(ids), 7000):
        store.assign("t", ids[start : start + 7000], weights[start : start + 7000], NO_CLOCK)
    assert (store.pull([batch_of(ids)], False)[0].rows == weights).all()
    stats = store.stats(["t"])["t"]
    assert 16 + 8 < stats["bytes"] / stats["rows"] - 4 * 16 <= 28


@pytest.mark.parametrize(
    "options",
    [
        {"dim": 0},
        {"dim": 2.5},
        {"min_count": 0},
        {"admit_probability": 0},
        {"admit_probability": 1.5},
        {"admit_probability": "half"},
        {"expire_after": "soon"},
        {"max_rows": 0},
        {"eviction": "fifo"},
        {"mode": "max"},
        {"precision": "int8"},
        {"init": "xavier"},
        {"init_scale": math.nan},
        {"hashing": "md5"},
        {"buckets": 10},
        {"dim": 4, "segments": [Segment("a", 1)]},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(options):
    with pytest.raises(InputError, match=f"table 'users': .*{next(iter(options))}"):
        TableConfig("users", **{"dim": 4, **options})
