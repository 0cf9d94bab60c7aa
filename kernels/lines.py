"""Counting the rows of a text file without parsing them."""

import numpy as np

from monolith_torch.kernels.compiler import kernel

_FEED, _RETURN = b"\n\r"


@kernel
def count_lines(text: np.ndarray) -> int:
    """How many lines are not empty. Written without branches, so that it vectorises."""
    count = 0
    for at in range(len(text) - 1):
        here, after = text[np.uint64(at)], text[np.uint64(at + 1)]
        count += (here != _FEED) & (here != _RETURN) & ((after == _FEED) | (after == _RETURN))
    return count + int(len(text) > 0 and text[-1] != _FEED and text[-1] != _RETURN)
