"""A binary min-heap of (rank, id) pairs in the first `size` rows of an array."""

import numpy as np

from monolith_torch.kernels.compiler import inlined, kernel


@inlined
def _entry(heap: np.ndarray, node: int) -> tuple[int, int]:
    return heap[node, 0], heap[node, 1]


@inlined
def _rise(heap: np.ndarray, hole: int, entry: tuple[int, int]) -> None:
    while hole > 0 and entry < _entry(heap, (hole - 1) // 2):
        heap[hole, 0], heap[hole, 1] = _entry(heap, (hole - 1) // 2)
        hole = (hole - 1) // 2
    heap[hole, 0], heap[hole, 1] = entry


@kernel
def push(heap: np.ndarray, size: int, entries: np.ndarray) -> None:
    for number in range(len(entries)):
        _rise(heap, size + number, _entry(entries, number))


@kernel
def pop(heap: np.ndarray, size: int, smallest: np.ndarray) -> None:
    """Move the smallest entries to `smallest`, in order."""
    for number in range(len(smallest)):
        smallest[number, 0], smallest[number, 1] = _entry(heap, 0)
        size -= 1
        hole, child = 0, 1
        while child < size:
            child += child + 1 < size and _entry(heap, child + 1) < _entry(heap, child)
            heap[hole, 0], heap[hole, 1] = _entry(heap, child)
            hole, child = child, 2 * child + 1
        _rise(heap, hole, _entry(heap, size))
