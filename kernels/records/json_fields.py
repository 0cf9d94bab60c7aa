"""Checking JSON objects against RFC 8259, and finding their fields without reading them."""

import numpy as np

from monolith_torch.kernels.compiler import inlined, kernel, subroutine

# What a field holds, as bits, so that those of a column merge. TEXT has no escapes. An absent field is 0.
NULL, INTEGER, FLOAT, FLAG, TEXT, OTHER = (1 << bit for bit in range(6))

_QUOTE, _ESCAPE, _COMMA, _COLON, _MINUS, _PLUS, _POINT, _ZERO, _E, _U = b'"\\,:-+.0eu'
_OBJECT, _ARRAY = b"{["
_TO_CLOSE = 2  # from either bracket to the one that closes it
_LOWER = 32
_SPACES = sum(1 << byte for byte in b" \t\n\r")
_ESCAPED = tuple(b'"\\/bfnrt')
_NULL, _TRUE, _FALSE = (int.from_bytes(word) for word in (b"null", b"true", b"false"))
_DEEPEST = 62  # a bit for each open bracket
_LONGEST_NUMBER = 200  # and with an exponent below 100, it is finite
_FAILED = -1


@inlined
def _byte(data: np.ndarray, at: int, end: int) -> int:
    """Zero, which JSON has nowhere, past the end."""
    return np.int64(data[np.uint64(at)]) if at < end else 0  # type: ignore[return-value]


@inlined
def _past_space(data: np.ndarray, at: int, end: int) -> int:
    while True:
        byte = _byte(data, at, end)
        if byte > 32 or not _SPACES >> byte & 1:
            return at
        at += 1


@inlined
def _past_digits(data: np.ndarray, at: int, end: int) -> int:
    while _ZERO <= _byte(data, at, end) <= _ZERO + 9:
        at += 1
    return at


@subroutine
def _code_unit(data: np.ndarray, at: int, end: int) -> int:
    """The number in an escape such as \\u00e9."""
    if _byte(data, at, end) != _ESCAPE or _byte(data, at + 1, end) != _U:
        return _FAILED
    unit = 0
    for place in range(at + 2, at + 6):
        digit, letter = _byte(data, place, end) - _ZERO, (_byte(data, place, end) | _LOWER) - ord("a")
        if not (0 <= digit < 10 or 0 <= letter < 6):
            return _FAILED
        unit = 16 * unit + (digit if digit < 10 else 10 + letter)
    return unit


@subroutine
def _past_special(data: np.ndarray, at: int, end: int) -> int:
    """Past an escape, or a character of several bytes. Neither may be half of a surrogate pair."""
    first = _byte(data, at, end)
    if first == _ESCAPE:
        if _byte(data, at + 1, end) in _ESCAPED:
            return at + 2
        unit = _code_unit(data, at, end)
        if 0xD800 <= unit < 0xDC00 and 0xDC00 <= _code_unit(data, at + 6, end) < 0xE000:
            return at + 12
        return _FAILED if unit == _FAILED or 0xD800 <= unit < 0xE000 else at + 6
    if not 0xC2 <= first <= 0xF4:
        return _FAILED
    low = 0xA0 if first == 0xE0 else 0x90 if first == 0xF0 else 0x80
    high = 0x9F if first == 0xED else 0x8F if first == 0xF4 else 0xBF
    stop = at + 2 + (first >= 0xE0) + (first >= 0xF0)
    for place in range(at + 1, stop):
        if not low <= _byte(data, place, end) <= high:
            return _FAILED
        low, high = 0x80, 0xBF
    return stop


@inlined
def _text(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """The kind of the string that opens at `at`, or 0 if it is bad, and its end."""
    kind, at = TEXT, at + 1
    while at != _FAILED:
        byte = _byte(data, at, end)
        if byte == _QUOTE:
            return kind, at + 1
        if 32 <= byte < 128 and byte != _ESCAPE:
            at += 1
        else:
            kind, at = OTHER if byte == _ESCAPE else kind, _past_special(data, at, end)
    return 0, end


@inlined
def _number(data: np.ndarray, start: int, end: int) -> tuple[int, int]:
    first = start + (_byte(data, start, end) == _MINUS)
    kind, at = INTEGER, first + 1 if _byte(data, first, end) == _ZERO else _past_digits(data, first, end)
    is_good = at > first
    if _byte(data, at, end) == _POINT:
        first = at + 1
        kind, at = FLOAT, _past_digits(data, first, end)
        is_good &= at > first
    if _byte(data, at, end) | _LOWER == _E:
        sign = _byte(data, at + 1, end)
        first = at + 1 + (sign == _MINUS) + (sign == _PLUS)
        kind, at = FLOAT, _past_digits(data, first, end)
        is_good &= at > first and (at - first < 3 or sign == _MINUS)
    return kind if is_good and at - start < _LONGEST_NUMBER else 0, at


@inlined
def _scalar(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    first = _byte(data, at, end)
    if first == _QUOTE:
        return _text(data, at, end)
    if first < ord("a"):
        return _number(data, at, end)
    word = 0
    for place in range(at, at + 4):
        word = word << 8 | _byte(data, place, end)
    if word in (_NULL, _TRUE):
        return NULL if word == _NULL else FLAG, at + 4
    return FLAG if word << 8 | _byte(data, at + 4, end) == _FALSE else 0, at + 5


@inlined
def _column(data: np.ndarray, start: int, end: int, names: np.ndarray) -> int:
    """The place of a key among `names`, by bisection."""
    low, high = 0, len(names)
    while low < high:
        middle, place = (low + high) >> 1, 0
        while start + place < end and data[start + place] == names[middle, place]:
            place += 1
        order = _byte(data, start + place, end) - names[middle, place]
        if order == 0:
            return middle
        low, high = (low, middle) if order < 0 else (middle + 1, high)
    return len(names)


@inlined
def _scan(
    data: np.ndarray, at: int, end: int, names: np.ndarray, kinds: np.ndarray, spans: np.ndarray
) -> bool:
    depth = objects = start = 0
    column = len(kinds)
    if _byte(data, _past_space(data, at, end), end) != _OBJECT:
        return False
    while True:
        # An item: in an object a key, and then a value or the bracket that opens one.
        at = _past_space(data, at, end)
        if objects & 1:
            kind, stop = _text(data, at, end) if _byte(data, at, end) == _QUOTE else (0, end)
            if not kind or (depth == 1 and kind != TEXT):
                return False
            if depth == 1:
                column = _column(data, at + 1, stop - 1, names)
            at = _past_space(data, stop, end)
            if _byte(data, at, end) != _COLON:
                return False
            at = _past_space(data, at + 1, end)
        start, first = at if depth == 1 else start, _byte(data, at, end)
        if first | _LOWER == _OBJECT:
            if depth == _DEEPEST:
                return False
            depth, objects, at = depth + 1, objects << 1 | (first == _OBJECT), _past_space(data, at + 1, end)
            if _byte(data, at, end) != first + _TO_CLOSE:
                continue
            kind = OTHER
        else:
            kind, at = _scalar(data, at, end)
            if not kind:
                return False
        # What follows it: brackets that close, and a comma.
        while True:
            if depth == 1 and column < len(kinds):
                kinds[column], spans[column, 0], spans[column, 1] = kind, start, at
            at = _past_space(data, at, end)
            if depth == 0:
                return at == end
            byte, at = _byte(data, at, end), at + 1
            if byte == _COMMA:
                break
            if byte != (_OBJECT if objects & 1 else _ARRAY) + _TO_CLOSE:
                return False
            kind, depth, objects = OTHER, depth - 1, objects >> 1


@kernel
def find_fields(
    data: np.ndarray,
    bounds: np.ndarray,
    names: np.ndarray,
    kinds: np.ndarray,
    spans: np.ndarray,
    is_sure: np.ndarray,
) -> None:
    """Write the kind [names, rows] and the span [names, rows, 2] of each field of the values at `bounds`.

    `names` are sorted, and each row of it ends in zeros. A row `is_sure` to be a JSON object, or else is
    bad or rare: it has an escape in a field's name, very deep brackets, or a number that may be infinite.
    If `kinds` and `spans` have a place more than `names`, it takes the last field with any other name.
    """
    for row in range(len(bounds)):
        start = bounds[row, 0]
        for column in range(len(kinds)):
            kinds[column, row], spans[column, row, 0], spans[column, row, 1] = 0, start, start
        is_sure[row] = _scan(data, start, bounds[row, 1], names, kinds[:, row], spans[:, row])
