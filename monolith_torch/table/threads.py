"""Running a kernel over many tables on several threads. Tables are independent, so results never vary.

The threads are PyTorch's own OpenMP team. Between two operations they spin on their cores, so they start at
once, where a pool of ours would first have to push them aside. A process without torch uses one thread.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from monolith_torch.kernels.intrinsics import openmp

# Waking a thread that has gone to sleep takes about as long as the work on this many ids.
_IDS_FOR_A_THREAD = 4000


def spread(kernel: Callable[..., None], offsets: np.ndarray, *arguments: Any) -> None:
    """Call a `parallel_kernel` on all tables. Table `t` has `offsets[t + 1] - offsets[t]` ids."""
    workers, torch = min(len(offsets) - 1, int(offsets[-1]) // _IDS_FOR_A_THREAD), sys.modules.get("torch")
    if workers > 1 and torch and (size := torch.get_num_threads()) > 1 and (functions := _openmp()):
        kernel((size, min(workers, size), *functions), offsets, *arguments)
    else:
        kernel(openmp.ALONE, offsets, *arguments)


@functools.cache
def _openmp() -> list[int | None]:
    """The addresses of `openmp.FUNCTIONS` in what torch links to, or none if it was built without them."""
    library = ctypes.CDLL(sys.modules["torch._C"].__file__)
    if not all(hasattr(library, name) for name in openmp.FUNCTIONS):
        return []
    return [ctypes.cast(getattr(library, name), ctypes.c_void_p).value for name in openmp.FUNCTIONS]
