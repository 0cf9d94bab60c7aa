"""Text to ids. Saved models depend on every rule here, so none of them ever changes."""

import numpy as np

from monolith_torch.kernels.compiler import inlined, kernel

_PRIME_1 = np.uint64(0x9E3779B185EBCA87)
_PRIME_2 = np.uint64(0xC2B2AE3D27D4EB4F)
_PRIME_3 = np.uint64(0x165667B19E3779F9)
_PRIME_4 = np.uint64(0x85EBCA77C2B2AE63)
_PRIME_5 = np.uint64(0x27D4EB2F165667C5)
_NOTHING = np.uint64(0)
_TEN = np.uint64(10)
_LARGEST_TENTH = np.uint64((2**64 - 1) // 10)
_LARGEST_NEGATIVE = np.uint64(2**63)
_MINUS, _POINT, _ZERO = b"-.0"


@inlined
def _rotate(bits: np.uint64, by: int) -> np.uint64:
    return (bits << np.uint64(by)) | (bits >> np.uint64(64 - by))


@inlined
def _word(text: np.ndarray, start: int, size: int) -> np.uint64:
    """Little-endian bytes as one number. Unsigned indices let the compiler make this a single load."""
    word = _NOTHING
    for byte in range(size):
        word |= np.uint64(text[np.uint64(start + byte)]) << np.uint64(8 * byte)
    return word


@inlined
def _round(lane: np.uint64, word: np.uint64) -> np.uint64:
    return _rotate(lane + word * _PRIME_2, 31) * _PRIME_1


@inlined
def _xxh64(text: np.ndarray, start: int, end: int) -> np.uint64:
    """XXH64 with seed 0."""
    at = start
    state = _PRIME_5
    if end - start >= 32:
        a, b, c, d = _PRIME_1 + _PRIME_2, _PRIME_2, _NOTHING, _NOTHING - _PRIME_1
        while at + 32 <= end:
            a = _round(a, _word(text, at, 8))
            b = _round(b, _word(text, at + 8, 8))
            c = _round(c, _word(text, at + 16, 8))
            d = _round(d, _word(text, at + 24, 8))
            at += 32
        state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
        for lane in (a, b, c, d):
            state = (state ^ _round(_NOTHING, lane)) * _PRIME_1 + _PRIME_4
    state += np.uint64(end - start)
    while at + 8 <= end:
        state = _rotate(state ^ _round(_NOTHING, _word(text, at, 8)), 27) * _PRIME_1 + _PRIME_4
        at += 8
    if at + 4 <= end:
        state = _rotate(state ^ (_word(text, at, 4) * _PRIME_1), 23) * _PRIME_2 + _PRIME_3
        at += 4
    while at < end:
        state = _rotate(state ^ (_word(text, at, 1) * _PRIME_5), 11) * _PRIME_1
        at += 1
    state = (state ^ (state >> np.uint64(33))) * _PRIME_2
    state = (state ^ (state >> np.uint64(29))) * _PRIME_3
    return state ^ (state >> np.uint64(32))


@inlined
def _has_letter(word: np.uint64) -> bool:
    """Letters have bit 6 set, and no character of an integer does."""
    return word & np.uint64(0x4040404040404040) != _NOTHING


@inlined
def _integer(text: np.ndarray, start: int, end: int) -> tuple[bool, np.uint64]:
    """Whether the text is an integer that fits 64 bits, with no leading zero, and its bit pattern."""
    # One test of eight bytes spares hexadecimal ids a branch that no processor can predict.
    if end - start >= 8 and _has_letter(_word(text, start, 8)):
        return False, _NOTHING
    negative = text[start] == _MINUS
    first = at = start + negative
    value = _NOTHING
    while at < end and _ZERO <= text[at] <= _ZERO + 9:
        digit = np.uint64(text[at] - _ZERO)
        if value > _LARGEST_TENTH or value * _TEN + digit < digit:
            return False, _NOTHING
        value = value * _TEN + digit
        at += 1
    if at == first or (text[first] == _ZERO and at > first + 1):
        return False, _NOTHING
    if at + 1 < end and text[at] == _POINT:
        at += 1
        while at < end and text[at] == _ZERO:
            at += 1
    if negative:
        return at == end and bool(value <= _LARGEST_NEGATIVE), _NOTHING - value
    return at == end, value


@kernel
def text_ids(text: np.ndarray, bounds: np.ndarray, ids: np.ndarray, offsets: np.ndarray) -> int:
    """The id of each `text[bounds[i] : bounds[i + 1]]` that is not empty. Returns how many there are."""
    count = 0
    offsets[0] = 0
    for row in range(len(bounds) - 1):
        start, end = np.int64(bounds[row]), np.int64(bounds[row + 1])
        if end > start:
            is_integer, value = _integer(text, start, end)
            ids[count] = np.int64(value if is_integer else _xxh64(text, start, end))
            count += 1
        offsets[row + 1] = count
    return count
