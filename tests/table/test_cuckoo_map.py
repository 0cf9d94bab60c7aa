import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monolith_torch.errors import InputError
from monolith_torch.kernels import cuckoo
from monolith_torch.table import CuckooMap
from monolith_torch.table.ids import as_ids
from tests.table.stores import batch_of, make_store

EXTREMES = [0, -1, 1, -(2**63), 2**63 - 1]
KEYS = {
    "sequential": lambda numbers: numbers,
    "strided": lambda numbers: numbers << 32,
    "high bits": lambda numbers: numbers << 47,
    "random": lambda numbers: np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 2**17)[numbers],
}


def assert_holds(index, expected):
    keys, values = index.items()
    assert len(index) == len(keys) == len(expected)
    buckets = index.regions[0].view((int(index.header["bucket_room"][0]), 2, cuckoo.SLOTS), np.uint32)
    assert sorted(buckets[:, 1][buckets[:, 0] != 0].tolist()) == list(range(len(index)))
    assert not buckets[int(index.header["used"][0]) :].any()
    assert not index.regions[1].view((index.room, 2), np.int64)[len(index) :].any()
    assert dict(zip(keys.tolist(), values.tolist(), strict=True)) == expected
    assert index.find(list(expected)).tolist() == list(expected.values())
    assert index.load <= cuckoo.MAX_LOAD


@pytest.mark.parametrize("pattern", KEYS)
@given(seed=st.integers(0, 2**32), steps=st.lists(st.tuples(st.booleans(), st.integers(0, 900)), max_size=8))
def test_it_follows_a_dict_through_inserts_erases_and_growth(pattern, seed, steps):
    random, index, expected = np.random.default_rng(seed), CuckooMap(), {}
    universe = KEYS[pattern](np.arange(3000))
    for erases, size in steps:
        keys = random.choice(universe, size)
        if erases:
            assert index.erase(keys) == sum(expected.pop(key, None) is not None for key in keys.tolist())
        else:
            values = random.integers(0, 2**62, size)
            index.insert(keys, values)
            expected.update(zip(keys.tolist(), values.tolist(), strict=True))
    assert_holds(index, expected)
    assert index.find(universe).tolist() == [expected.get(key, -1) for key in universe.tolist()]


@pytest.mark.parametrize("pattern", KEYS)
def test_no_key_is_lost_while_it_doubles_many_times(pattern):
    index, keys = CuckooMap(), KEYS[pattern](np.arange(2**17))
    for start in range(0, len(keys), 5000):
        index.insert(keys[start : start + 5000], np.arange(len(keys))[start : start + 5000])
    assert_holds(index, {key: value for value, key in enumerate(keys.tolist())})
    assert index.load > 0.95 * cuckoo.MAX_LOAD


def unmix(bits):
    """The inverse of `mixing.mix`."""
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        bits ^= bits >> shift ^ bits >> 2 * shift
        bits = bits * pow(factor, -1, 2**64) % 2**64
    return bits


@pytest.mark.parametrize("tag", [0, 1, 77, 2**32 - 1])
def test_keys_that_share_a_tag_are_told_apart(tag):
    store, index = make_store(dim=1), CuckooMap()
    index.header["salt"] = store.tables["t"].index.header["salt"] = 0
    keys = as_ids([unmix(tag << 32 | low) for low in range(12)])
    index.insert(keys[:10], np.arange(10))
    buckets = index.regions[0].view((cuckoo.SEGMENT, 2, cuckoo.SLOTS), np.uint32)
    assert (buckets[:, 0] == max(tag, 1)).sum() == 10
    assert index.erase(keys[[0, 4, 11]]) == 2
    assert index.find(keys).tolist() == [-1, 1, 2, 3, -1, 5, 6, 7, 8, 9, -1, -1]
    store.assign("t", keys[:10], np.arange(1, 11, dtype=np.float32)[:, None], 0)
    assert store.pull([batch_of(keys)], False)[0].rows.ravel().tolist() == [*range(1, 11), 0, 0]


def test_it_grows_a_segment_at_a_time():
    index, sizes = CuckooMap(), []
    for key in range(3000):
        index.insert([key], [key])
        sizes.append(index.sizes[0])
    assert set(np.diff(sizes)) == {0, cuckoo.SEGMENT * 64}


def test_repeating_or_churning_keys_does_not_grow_it():
    index = CuckooMap()
    index.insert(np.arange(2000), np.arange(2000))
    size = index.nbytes
    index.insert(np.tile(np.arange(2000), 100), np.zeros(200_000, int))
    for start in range(0, 100_000, 100):
        index.erase(np.arange(start, start + 100))
        index.insert(np.arange(start + 2000, start + 2100), np.arange(100))
    assert len(index) == 2000
    assert index.nbytes < 2 * size


def test_every_64_bit_value_is_a_key():
    index = CuckooMap()
    assert index.find(EXTREMES).tolist() == [-1] * 5
    assert index.erase(EXTREMES) == 0
    index.insert(EXTREMES, [0, 1, 2, 3, 2**63 - 1])
    assert index.find(np.array(EXTREMES).view(np.uint64)).tolist() == [0, 1, 2, 3, 2**63 - 1]
    assert index.find([2**64 - 1, -1]).tolist() == [1, 1]
    assert index.erase([0, 0]) == 1
    assert index.find([[0, -1]]).tolist() == [[-1, 1]]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda index: pickle.loads(pickle.dumps(index))])
def test_a_copy_is_independent(duplicate):
    index = CuckooMap()
    index.insert([5, 6], [1, 2])
    other = duplicate(index)
    index.erase([5])
    assert_holds(other, {5: 1, 6: 2})


@pytest.mark.parametrize(
    ("keys", "values", "message"),
    [
        ([1], [-1], "negative"),
        ([1, 2], [0], "one value for each key"),
        (np.array([1.0]), [0], "must be integers"),
        ([2**64], [0], "fits 64 bits"),
        (["7"], [0], "fits 64 bits"),
        ([True], [0], "fits 64 bits"),
    ],
)
def test_bad_input_is_refused(keys, values, message):
    with pytest.raises(InputError, match=message):
        CuckooMap().insert(keys, values)
