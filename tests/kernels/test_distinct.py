from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from monolith_torch.table.distinct import find_distinct
from monolith_torch.table.store import TableIds

IDS = st.one_of(
    st.integers(-3, 3), st.integers(-(2**63), 2**63 - 1), st.integers(0, 20).map(lambda n: n << 40)
)


@given(st.lists(st.lists(IDS, max_size=60), min_size=1, max_size=5))
def test_each_table_gets_its_distinct_ids_in_order_of_first_appearance(tables):
    offsets = np.cumsum([0, *map(len, tables)])
    ids = np.array([id_ for own in tables for id_ in own], np.int64)
    distinct, counts, inverse = find_distinct(TableIds(tuple("abcde"[: len(tables)]), offsets, ids))
    for number, own in enumerate(tables):
        run = slice(*distinct.offsets[number : number + 2])
        assert list(zip(distinct.ids[run], counts[run], strict=True)) == list(Counter(own).items())
        assert distinct.ids[run][inverse[offsets[number] : offsets[number + 1]]].tolist() == own
