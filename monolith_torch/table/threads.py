"""Running a kernel on several threads. No two write to one place, so results never vary.

The threads are PyTorch's own OpenMP team, which a pool of ours would have to push off the cores. A process
without torch uses one thread.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from monolith_torch.kernels.intrinsics import openmp

# Waking a thread that has gone to sleep takes about as long as the work on this many ids.
_IDS_FOR_A_THREAD = 4000


class _Thread(threading.local):
    is_alone = False


_thread = _Thread()


def work_alone() -> None:
    """Makes this background thread run kernels alone: its own OpenMP team would compete with training."""
    _thread.is_alone = True


def spread(kernel: Callable[..., None], offsets: np.ndarray, *arguments: Any) -> None:
    """Call a `parallel_kernel` on all tables. Table `t` has `offsets[t + 1] - offsets[t]` ids."""
    _launch(kernel, min(len(offsets) - 1, int(offsets[-1]) // _IDS_FOR_A_THREAD), offsets, arguments)


def spread_evenly(kernel: Callable[..., None], offsets: np.ndarray, *arguments: Any) -> None:
    """The same for a kernel that takes any range of the ids, so that threads can share a table."""
    _launch(kernel, int(offsets[-1]) // _IDS_FOR_A_THREAD, offsets[-1:], arguments)


def _launch(
    kernel: Callable[..., None], workers: int, offsets: np.ndarray, arguments: tuple[Any, ...]
) -> None:
    torch = sys.modules.get("torch")
    may_share = workers > 1 and not _thread.is_alone
    if may_share and torch and (size := torch.get_num_threads()) > 1 and (functions := _openmp()):
        kernel((size, min(workers, size), *functions), offsets, *arguments)
    else:
        kernel(openmp.ALONE, offsets, *arguments)


@contextmanager
def without_spinning() -> Iterator[None]:
    """Within this, OpenMP's threads sleep between two operations, unless the environment says how they wait.

    Otherwise they spin for milliseconds, on the core that the thread they wait for needs. The setting for
    that is read only as torch loads. But libgomp also stops spinning while it has more threads than there
    are cores, so a team of that size is made, and left asleep.
    """
    if not (functions := _openmp()) or os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}:
        yield
        return
    parallel, harmless, _ = functions
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)(
        parallel or 0
    )
    is_over = threading.Event()

    def keep_team() -> None:
        run(harmless, None, (os.cpu_count() or 1) + 1, 0)
        is_over.wait()

    threading.Thread(target=keep_team, name="sleeping team", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


@functools.cache
def _openmp() -> list[int | None]:
    """The addresses of `openmp.FUNCTIONS` in what torch links to, or none if it was built without them."""
    library = ctypes.CDLL(sys.modules["torch._C"].__file__)
    if not all(hasattr(library, name) for name in openmp.FUNCTIONS):
        return []
    return [ctypes.cast(getattr(library, name), ctypes.c_void_p).value for name in openmp.FUNCTIONS]
