import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from monolith_torch.encoding import FeatureIndex
from monolith_torch.encoding.index import HotCache, feature_keys, write_index
from monolith_torch.errors import CorruptFileError, InputError

keys = st.sets(st.integers(0, 2**64 - 1) | st.integers(2**63, 2**63 + 300), max_size=300)


@given(keys, keys)
@example(set(), {0, 2**64 - 1})
@example({0, 2**64 - 1}, {1, 2**64 - 2})
@example(set(range(1, 1000, 2)), set(range(1001)))
def test_it_agrees_with_a_dict_even_where_keys_crowd(present, others):
    positions = {key: position for position, key in enumerate(sorted(present))}
    asked = [*present, *others]
    found = FeatureIndex(np.array(sorted(present), np.uint64)).find(np.array(asked, np.uint64))
    assert found.tolist() == [positions.get(key, -1) for key in asked]


def test_a_written_index_is_mapped_and_small(tmp_path):
    ids = np.arange(300_000)
    sorted_keys = np.sort(feature_keys("user", ids))
    write_index(tmp_path / "index.npy", np.array_split(sorted_keys, 7))
    assert np.array_equal(np.load(tmp_path / "index.npy"), sorted_keys)
    index = FeatureIndex.open(tmp_path / "index.npy")
    assert np.array_equal(
        index.positions("user", ids), np.searchsorted(sorted_keys, feature_keys("user", ids))
    )
    assert (index.positions("item", ids) == -1).all()
    assert index.nbytes <= 8.1 * len(ids)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "index.npy").read_bytes()[:-8])
    with pytest.raises(CorruptFileError, match=r"cut\.npy"):
        FeatureIndex.open(tmp_path / "cut.npy")


def test_ids_are_read_as_everywhere_else():
    index = FeatureIndex(feature_keys("user", [196]))
    assert index.positions("user", [196, "196", "196.0", "0196", None, "é"]).tolist() == [0, 0, 0, -1, -1, -1]
    with pytest.raises(InputError, match="float"):
        index.positions("user", [196.5])


def test_the_stored_keys_never_change():
    assert feature_keys("user", [7]).tolist() == [4146703339634611441]


@given(st.sets(st.integers(-20, 20)), st.lists(st.integers(-20, 20), max_size=200), st.integers(1, 40))
def test_the_short_cut_gives_the_same_positions(kept, ids, size):
    index = FeatureIndex(np.sort(feature_keys("x", list(kept))))
    cache = HotCache(index, "x", size)
    assert np.array_equal(cache.positions(ids), index.positions("x", ids))
    assert cache.hits <= len(ids) - len(set(ids) - {0})
