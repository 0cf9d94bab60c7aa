"""Memory that grows without being copied."""

import contextlib
import itertools
import math
import mmap
import sys

import numpy as np
from numpy.typing import DTypeLike

from monolith_torch.io import temporary_file

_HUGE_PAGE = 2 << 20
_COPY_BYTES, _WRITE_BYTES = 8 << 20, 64 << 10
_IS_LINUX = sys.platform == "linux"
# Tables often grow at the same pace. Their starts are staggered, or a single step would fault in a huge page
# for each of them.
_LEADS = itertools.cycle([(turn * 7 % 17) << 16 for turn in range(17)])


class Region:
    """Zeroed, page-aligned memory. A page costs nothing until it is written, so reserving ahead is free.

    Growing moves page tables and not bytes. The address may change, so no view may be held meanwhile.
    """

    def __init__(self) -> None:
        self._lead, self._is_large, self.is_on_disk = next(_LEADS), False, False
        self._adopt(_map(_HUGE_PAGE // 2 + 2 * self._lead, huge=False))

    def reserve(self, size: int) -> None:
        if self._lead + size <= len(self._memory):
            return
        length = (1 << int(size - 1).bit_length()) + _HUGE_PAGE
        if _IS_LINUX and self._is_large:
            self._memory.resize(length)
            self._adopt(self._memory)
        else:
            # A small region is copied once, so that all of a large one lies on huge pages.
            larger = _map(length, huge=True)
            larger[self._lead : len(self._memory)] = memoryview(self._memory)[self._lead :]
            self.move_to(larger, is_on_disk=False)

    def copy(self, size: int, to_disk: bool) -> mmap.mmap:
        """Returns a new mapping of the same length with the first `size` bytes, in memory or in a file."""
        length, end = len(self._memory), self._lead + size
        if not to_disk:
            memory = _map(length, huge=True)
            for start in range(0, end, _COPY_BYTES):
                piece = slice(start, min(start + _COPY_BYTES, end))
                memory[piece] = memoryview(self._memory)[piece]
                self.unmap_pages()
            return memory
        with temporary_file() as file:
            # Linux caches a file in pieces as large as its writes, and a lookup would map a whole one.
            for start in range(0, end, _WRITE_BYTES):
                file.write(memoryview(self._memory)[start : min(start + _WRITE_BYTES, end)])
            file.truncate(length)
            memory = mmap.mmap(file.fileno(), length)
        memory.madvise(mmap.MADV_RANDOM)
        return memory

    def move_to(self, memory: mmap.mmap, is_on_disk: bool) -> None:
        self._is_large, self.is_on_disk = not is_on_disk, is_on_disk
        self._adopt(memory)

    def unmap_pages(self) -> None:
        """Pages of a file that were read count as the process's own, and are the last to be given up."""
        if self.is_on_disk:
            self._memory.madvise(mmap.MADV_DONTNEED)

    def flat(self, count: int, dtype: DTypeLike) -> np.ndarray:
        return np.frombuffer(self._memory, dtype, count, self._lead)

    def view(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return self.flat(math.prod(shape), dtype).reshape(shape)

    def _adopt(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self.address = self.flat(1, np.uint8).ctypes.data


def _map(size: int, huge: bool) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if _IS_LINUX:
        # Random reads of a large table are bound by address translation. Some kernels have no huge pages.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return memory
