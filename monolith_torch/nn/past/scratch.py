"""Arrays that may be larger than memory."""

import math
import mmap
import tempfile
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

_MOST_IN_MEMORY = 32 << 20


def empty(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
    """A large one lies in a temporary file."""
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) <= _MOST_IN_MEMORY:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        # Not a sparse file, in which a full disk would kill the process at a write.
        for start in range(0, size, len(zeros := bytes(1 << 20))):
            file.write(zeros[: size - start])
        return mapped(file, dtype).reshape(shape)


def mapped(file: IO[bytes], dtype: DTypeLike) -> np.ndarray:
    """All that was written to the file, which may then be closed."""
    file.flush()
    return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype) if file.tell() else np.empty(0, dtype)
