"""Running a kernel over many tables on several threads. Tables are independent, so results never vary."""

import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from typing import Any

import numpy as np

# Waking a thread takes about as long as the work on this many ids.
_IDS_FOR_A_THREAD = 12_000


def spread(kernel: Callable[..., None], offsets: np.ndarray, *arguments: Any) -> None:
    """Call `kernel(first, last, *arguments)` on ranges of tables that have about as many ids each."""
    tables = len(offsets) - 1
    threads = min(tables, int(offsets[-1]) // _IDS_FOR_A_THREAD)
    if threads < 2 or (threads := min(threads, _allowed())) < 2:
        kernel(0, tables, *arguments)
        return
    middles = (offsets[:-1] + offsets[1:]) / 2
    cuts = [0, *middles.searchsorted(np.arange(1, threads) * (offsets[-1] / threads)).tolist(), tables]
    others = [_pool().submit(kernel, first, last, *arguments) for first, last in pairwise(cuts[1:])]
    try:
        kernel(0, cuts[1], *arguments)
    finally:
        wait(others)
    for other in others:
        other.result()


def _allowed() -> int:
    """`torch.set_num_threads` governs the tables too. A process without torch uses all cores."""
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if torch else os.cpu_count() or 1


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="tables")


os.register_at_fork(after_in_child=_pool.cache_clear)
