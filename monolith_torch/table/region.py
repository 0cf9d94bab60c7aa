"""Memory that grows without being copied."""

import contextlib
import math
import mmap
import sys

import numpy as np
from numpy.typing import DTypeLike

_HUGE_PAGE = 2 << 20
_CAN_REMAP = sys.platform == "linux"


class Region:
    """Zeroed, page-aligned memory. A page costs nothing until it is written, so reserving ahead is free.

    Growing moves page tables and not bytes. The address may change, so no view may be held meanwhile.
    """

    def __init__(self) -> None:
        self._adopt(_map(mmap.PAGESIZE))

    def reserve(self, size: int) -> None:
        if size <= len(self._memory):
            return
        size = 1 << int(size - 1).bit_length()
        if _CAN_REMAP and len(self._memory) >= _HUGE_PAGE:
            self._memory.resize(size)
            self._adopt(self._memory)
        else:
            # A small region is copied once more, so that all of a large one lies on huge pages.
            larger = _map(size)
            larger.write(self._memory)
            self._adopt(larger)

    def flat(self, count: int, dtype: DTypeLike) -> np.ndarray:
        return np.frombuffer(self._memory, dtype, count)

    def view(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return self.flat(math.prod(shape), dtype).reshape(shape)

    def _adopt(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self.address = np.frombuffer(memory, np.uint8).ctypes.data


def _map(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if _CAN_REMAP and size >= _HUGE_PAGE:
        # Random reads of a large table are bound by address translation. Some kernels have no huge pages.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
