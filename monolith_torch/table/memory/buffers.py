"""Arrays for one step, whose memory the next step uses again.

The allocator gives large blocks back to the system, and faulting them in anew costs as much as a lookup.
"""

import math
import weakref
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

from monolith_torch.table.memory.region import Region

_LEAST_POOLED = 128 << 10
_MOST_POOLED = 256 << 20
# Of each size. Small ones are many at once, since batches are prepared ahead.
_LEAST_KEPT, _BYTES_KEPT = 6, 64 << 20

_idle: dict[int, deque[Region]] = {}


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`. The memory returns to the pool when the last array or tensor on it is gone."""
    size = int(math.prod(shape)) * np.dtype(dtype).itemsize
    if not _LEAST_POOLED <= size <= _MOST_POOLED:
        return np.empty(shape, dtype)
    bits = (size - 1).bit_length()
    idle = _idle.setdefault(bits, deque(maxlen=max(_LEAST_KEPT, _BYTES_KEPT >> max(bits, 20))))
    try:
        region = idle.pop()
    except IndexError:
        region = Region()
    region.reserve(size)
    # Every view has the flat array as its base, so that outlives them all.
    flat = region.flat(math.prod(shape), dtype)
    weakref.finalize(flat, idle.append, region).atexit = False
    return flat.reshape(shape)
