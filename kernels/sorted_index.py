"""Finding 64-bit hashes in one sorted array.

Hashes are spread evenly, so a key's value says nearly where it is. A small directory gives the start of each
equal range of values; within a range, interpolation lands within a few places of the key. A lookup then
costs one trip to memory, which is prefetched, where a binary search makes a dozen that cannot be.
"""

import numpy as np

from monolith_torch.kernels.compiler import inlined, kernel
from monolith_torch.kernels.hashing.mixing import GOLDEN, combine
from monolith_torch.kernels.intrinsics.memory import AHEAD, prefetch

# With this many keys in a range the directory costs 0.083 bytes a key, and a guess is off by at most 5
# places (one standard deviation), so the window seldom misses.
KEYS_A_RANGE = 96
_WINDOW = 32
_KEYS_A_LINE = 8
_HALF = np.uint64(32)
_LOW_HALF = np.uint64(2**32 - 1)


@kernel
def feature_keys(salt: int, ids: np.ndarray, keys: np.ndarray) -> None:
    for i in range(len(ids)):
        keys[i] = combine(salt, ids[i])


@inlined
def _place(key: np.uint64, ranges: int) -> tuple[np.int64, np.int64]:
    """The key's range, and how far into the range it is, in 32 bits."""
    scaled = (key >> _HALF) * np.uint64(ranges)
    return np.int64(scaled >> _HALF), np.int64(scaled & _LOW_HALF)


@kernel
def fill_directory(index: np.ndarray, directory: np.ndarray) -> None:
    """Range `r` is to hold `index[directory[r] : directory[r + 1]]`. The directory starts as zeros."""
    for key in index:
        directory[_place(key, len(directory) - 1)[0] + 1] += 1
    for r in range(1, len(directory)):
        directory[r] += directory[r - 1]


@inlined
def _last_not_above(index: np.ndarray, start: int, size: int, key: np.uint64) -> int:
    """Binary search without branches. Gives `start` if every key is above."""
    while size > 1:
        half = size >> 1
        start += half * (index[np.uint64(start + half)] <= key)
        size -= half
    return start


@inlined
def _guess(index: np.ndarray, directory: np.ndarray, key: np.uint64) -> int:
    """The start of the window in which the key should be."""
    r, fraction = _place(key, len(directory) - 1)
    middle = directory[r] + ((directory[r + 1] - directory[r]) * fraction >> 32)
    return max(0, min(middle - _WINDOW // 2, len(index) - _WINDOW))


@inlined
def _search(index: np.ndarray, directory: np.ndarray, key: np.uint64, guess: int) -> int:
    if len(index) >= _WINDOW and index[guess] <= key <= index[guess + _WINDOW - 1]:
        at = _last_not_above(index, guess, _WINDOW, key)
    else:
        r = _place(key, len(directory) - 1)[0]
        at = _last_not_above(index, directory[r], directory[r + 1] - directory[r], key)
    return at if at < len(index) and index[at] == key else -1


@kernel
def find(index: np.ndarray, directory: np.ndarray, keys: np.ndarray, positions: np.ndarray) -> None:
    """The position of each key in the index, or -1."""
    for i in range(len(keys)):
        positions[i] = _guess(index, directory, keys[i])
    for i in range(len(keys)):
        if i + AHEAD < len(keys):
            for line in range(0, _WINDOW + 1, _KEYS_A_LINE):
                prefetch(index, positions[i + AHEAD] + line)
        positions[i] = _search(index, directory, keys[i], positions[i])


@kernel
def find_cached(
    index: np.ndarray,
    directory: np.ndarray,
    salt: int,
    ids: np.ndarray,
    cache: np.ndarray,
    positions: np.ndarray,
) -> int:
    """As `feature_keys` and then `find`, by way of a cache. Returns the number of hits.

    Each row of `cache` is some id and its true position, so no value has to stand for an empty row.
    """
    hits = len(ids)
    for i in range(len(ids)):
        row = _place(np.uint64(ids[i]) * GOLDEN, len(cache))[0]
        if cache[row, 0] != ids[i]:
            key = combine(salt, ids[i])
            cache[row, 0] = ids[i]
            cache[row, 1] = _search(index, directory, key, _guess(index, directory, key))
            hits -= 1
        positions[i] = cache[row, 1]
    return hits
