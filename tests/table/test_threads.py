import numpy as np
import pytest
import torch

from monolith_torch.kernels.intrinsics.openmp import parallel_kernel
from monolith_torch.table.threads import spread, spread_evenly


@pytest.fixture(autouse=True)
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@parallel_kernel
def visit(first, last, visits, firsts, fail_at):
    for table in range(first, last):
        if table == fail_at:
            raise MemoryError("no room")
        visits[table] += 1
        firsts[table] = first


@pytest.mark.parametrize(
    ("sizes", "firsts"),
    [
        ([5] * 3, [0, 0, 0]),
        ([10**6], [0]),
        ([10**6] * 2, [0, 1]),
        ([10**6] * 8, [0, 0, 2, 2, 4, 4, 6, 6]),
        ([0, 10**6, 0, 3, 0], [0, 1, 2, 2, 2]),
    ],
)
def test_every_table_is_visited_once_in_even_shares(sizes, firsts):
    seen = np.zeros((2, len(sizes)), np.int64)
    spread(visit, np.cumsum([0, *sizes]), *seen, -1)
    assert seen.tolist() == [[1] * len(sizes), firsts]


@pytest.mark.parametrize(
    ("size", "firsts"), [(0, []), (5, [0]), (9001, [0, 4500]), (20_000, [0, 5000, 10_000, 15_000])]
)
def test_threads_share_the_ids_of_one_table(size, firsts):
    seen = np.zeros((2, size), np.int64)
    spread_evenly(visit, np.array([0, size]), *seen, -1)
    assert (seen[0] == 1).all() and np.unique(seen[1]).tolist() == firsts


@pytest.mark.parametrize("size", [1, 10**6])
def test_an_error_on_any_thread_reaches_the_caller(size):
    with pytest.raises(MemoryError, match="no room"):
        spread(visit, np.arange(5) * size, *np.zeros((2, 4), np.int64), 3)
