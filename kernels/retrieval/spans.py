"""Moving strings of bytes between buffers."""

import numpy as np

from monolith_torch.kernels.compiler import kernel


@kernel
def copy_spans(
    source: np.ndarray, starts: np.ndarray, lengths: np.ndarray, target: np.ndarray, places: np.ndarray
) -> None:
    """Copy `lengths[i]` bytes from `starts[i]` to `places[i]`."""
    for span in range(len(lengths)):
        own, into = source[starts[span] :], target[places[span] :]
        for byte in range(np.uint64(max(lengths[span], 0))):
            into[byte] = own[byte]
