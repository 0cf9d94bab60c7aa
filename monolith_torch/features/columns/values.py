"""Numbers, labels and weights from columns of any type, and the Arrow type checks that all readers share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.features.columns.raw import RawColumns, escape_braces

NEGATIVE_RATE, LABEL_DELAY = "negative_rate", "label_delay"

_DECIMAL = r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$"
# Full-width digits, the typesetter's minus, and negative numbers as accountants write them.
_TYPED_FORMS = [
    *((chr(ord(sign) + 0xFEE0), sign) for sign in "0123456789.+-"),
    ("\u2212", "-"),
    (r"^\(([\d.]+)\)$|^([\d.]+)-$", r"-\1\2"),
]
_THOUSANDS = r"^[^\d,.]*[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d+)?[^\d,.]*$"
_UNIT = r"^\s*[^\d\s.,+-]*\s*[+-]?[\d.,]*\d\s*\D*$"
MISSING = ["", "na", "n/a", "nan", "none", "null", "\\n"]
_MOST_WEIGHT = 1e12
LARGEST = float(np.finfo(np.float32).max)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def is_list(kind: pa.DataType) -> bool:
    lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
    return isinstance(kind, lists)


def plain(values: pa.Array) -> pa.Array:
    """Decode dictionary, extension and view arrays to a basic Arrow type."""
    if pa.types.is_dictionary(values.type):
        return plain(values.dictionary).take(values.indices)
    if isinstance(values.type, pa.BaseExtensionType) and values.type == pa.uuid():
        return pa.array([value and str(value) for value in values.to_pylist()], pa.string())
    if isinstance(values.type, pa.BaseExtensionType):
        return plain(values.storage)
    if pa.types.is_string_view(values.type):
        return values.cast(pa.large_string())
    if pa.types.is_binary_view(values.type) or pa.types.is_fixed_size_binary(values.type):
        return values.cast(pa.large_binary())
    return values


def as_text(values: pa.Array) -> pa.Array:
    """Text or bytes as one type, with no check that they are UTF-8."""
    return values.cast(pa.large_binary()).view(pa.large_string())


def may_hold(texts: pa.Array | pa.ChunkedArray, sign: str) -> bool:
    """A fast pre-check for `sign`. It is false only if every byte is ASCII and sorts after `sign`."""
    return any(
        np.frombuffer(chunk.buffers()[2] or b"", np.int8).min(initial=127) <= ord(sign)
        for chunk in getattr(texts, "chunks", [texts])
    )


def changed_where(texts: pa.Array, mask: pa.Array, change: Callable[[str], str]) -> pa.Array:
    """Apply a Python function to the masked texts, once for each distinct text."""
    distinct = texts.filter(mask).dictionary_encode()
    changed = pa.array(list(map(change, distinct.dictionary.to_pylist())), texts.type)
    return pc.replace_with_mask(texts, to_mask(mask), changed.take(distinct.indices))


def to_mask(flags: pa.Array) -> np.ndarray:
    return (flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False)


def parse_numbers(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Float64 values, NaN where missing or unreadable, and which are unreadable."""
    kind = values.type
    if not (pa.types.is_temporal(kind) or pa.types.is_nested(kind)):
        try:
            numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            return numbers, np.zeros(len(values), bool)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            pass
    if not is_text(kind):
        return np.full(len(values), np.nan), to_mask(values.is_valid())
    text = pc.ascii_lower(pc.ascii_trim_whitespace(as_text(values)))
    for word, digit in (("true", "1"), ("false", "0")):
        text = pc.if_else(pc.equal(text, word), digit, text)
    if pc.match_substring_regex(text, r"[^ -~]|[)-]$").true_count:
        for pattern, ascii_form in _TYPED_FORMS:
            text = pc.replace_substring_regex(text, pattern, ascii_form)
    readable = pc.match_substring_regex(text, _DECIMAL)
    numbers = pc.if_else(readable, text, None).cast(pa.float64()).to_numpy(zero_copy_only=False)
    missing = pc.is_in(text, pa.array(MISSING, text.type))
    return numbers, to_mask(pc.invert(pc.or_(readable, missing)))


def read_numbers(columns: RawColumns, name: str) -> np.ndarray:
    """Read a column as numbers, in the same way as `Number` but with no transform.

    Args:
        columns: The raw columns.
        name: The name of the column to read.

    Returns:
        A float64 array of shape `[rows]`, with NaN where the value is missing or bad. It may be read-only.

    Raises:
        InputError: If there is no such column. A bad value is recorded in `columns` instead.
    """
    values = plain(columns.column(name))
    numbers, unreadable = parse_numbers(values)
    reason = "{} is not a number such as 1234.5"
    if is_text(values.type) and unreadable.any():
        for pattern, advice in _advice(as_text(values)):
            fits = unreadable & to_mask(pc.match_substring_regex(as_text(values), pattern))
            columns.reject(name, fits, f"{reason}; {advice}", values)
    columns.reject(name, unreadable, reason, values)
    too_large = np.abs(numbers) > LARGEST
    if too_large.any():
        columns.reject(name, too_large, "{} is not a finite 32-bit number", values)
        return np.where(too_large, np.nan, numbers)
    return numbers


def _advice(text: pa.Array) -> list[tuple[str, str]]:
    """Return pairs of a pattern and the advice for text that matches it. The first match is used."""
    commas = text.filter(pc.match_substring_regex(text, r"^\s*[+-]?[\d,]+,\d+\s*$"))
    has_decimal_commas = pc.match_substring_regex(commas, _THOUSANDS).false_count > 0
    # Never the decimal comma alone for 1,234, which it would make a thousand times too small.
    thousands = "for commas between thousands, set data.thousands=,"
    either = f"{thousands} (only if it is a fraction with three decimals, data.decimal=,)"
    return [
        *([] if has_decimal_commas else [(r"^\s*[+-]?[1-9]\d{0,2},\d{3}\s*$", either)]),
        (
            r"^\s*[+-]?\d+,(\d{1,2}|\d{4,})\s*$|^\s*[+-]?(0|\d{4,}),\d+\s*$",
            "for decimal commas, set data.decimal=,",
        ),
        (r"^\s*[+-]?\d+,\d{3}\s*$", "the column has decimal commas, so set data.decimal=,"),
        (_THOUSANDS, thousands),
        (r"^\s*[+-]?\d{1,3}(\.\d{3})+,\d+\s*$", "set data.thousands=. and data.decimal=,"),
        (
            r"^\s*[+-]?\d{1,3}((\.\d{3}){2,}|([\p{Zs}'_]\d{3})+([.,]\d+)?)\s*$",
            "name the mark between thousands in data.thousands",
        ),
        (r"^\s*\[.*\]\s*$", "a list of numbers is a feature of the kind vector"),
        (r"^\D*$|^#.*[!?]$", "if it means a missing value, list it in data.missing"),
        (_UNIT, "to drop a unit such as kg or $, list it in data.units"),
    ]


def read_flags(columns: RawColumns, name: str, *, optional: bool) -> np.ndarray:
    """0 and 1, and with `optional` NaN where missing."""
    values = plain(columns.column(name))
    flags, unreadable = parse_numbers(values)
    bad = (flags != 0) & (flags != 1)
    if optional:
        bad &= unreadable | ~np.isnan(flags)
    reason = "a label is 0, 1, true or false, not {}"
    if bad.any():
        named = "; make one of it with {{name: " + escape_braces(name)
        by_number = ", at_least: 4}}, or predict the number with kind: regression"
        columns.reject(name, bad & ~np.isnan(flags), reason + named + by_number, values)
        columns.reject(name, unreadable, reason + named + ", one_of: [the values that count as 1]}}", values)
    columns.reject(name, bad, reason, values)
    return np.where(bad, 0, flags)


def read_choices(columns: RawColumns, name: str, choices: Sequence[Any]) -> np.ndarray:
    """Each value's place among `choices`: -1 if it has none, and NaN if it is missing.

    A value is a choice if it is spelled the same, or else is the same number. So the type of a column does
    not matter. Among choices of text only an empty value is missing, since "none" may well be meant.
    """
    values = plain(columns.column(name))
    if pa.types.is_nested(values.type):
        columns.reject(name, to_mask(values.is_valid()), "{} is not one value", values)
        return np.full(len(values), np.nan)
    text = as_text(values) if is_text(values.type) else values.cast(pa.large_string())
    coded = pc.ascii_trim_whitespace(text.fill_null("")).dictionary_encode()
    found, spelled = coded.dictionary, pa.array([str(each).strip() for each in choices], pa.large_string())
    (numbers, unreadable), wanted = parse_numbers(found), parse_numbers(spelled)[0]
    exact = pa.array(wanted, mask=~(np.abs(wanted) < 2**53))
    same_number = pc.index_in(pa.array(numbers + 0.0), exact, skip_nulls=True)
    places = pc.coalesce(pc.index_in(found, spelled), same_number).fill_null(-1).to_numpy().astype(np.float64)
    has_words = is_text(values.type) and np.isnan(wanted).any()
    missing = to_mask(pc.equal(found, "")) if has_words else np.isnan(numbers) & ~unreadable
    return np.where(missing, np.nan, places)[coded.indices.to_numpy()]


def read_weights(columns: RawColumns, name: str) -> np.ndarray:
    values = plain(columns.column(name))
    weights, _ = parse_numbers(values)
    bad = ~((weights >= 0) & (weights <= _MOST_WEIGHT))
    columns.reject(name, bad, f"a weight is a number from 0 to {_MOST_WEIGHT:.0e}, not {{}}", values)
    return np.where(bad, 0, weights).astype(np.float32)


def read_label_delays(columns: RawColumns) -> np.ndarray:
    if LABEL_DELAY not in columns:
        return np.zeros(len(columns))
    values = plain(columns.column(LABEL_DELAY))
    seconds, unreadable = parse_numbers(values)
    bad = unreadable | (seconds < 0) | np.isinf(seconds)
    columns.reject(LABEL_DELAY, bad, "a delay is a number of seconds, 0 or more, not {}", values)
    return np.where(np.isnan(seconds) | bad, 0.0, seconds).astype(np.float64)


def read_negative_rates(columns: RawColumns) -> np.ndarray:
    if NEGATIVE_RATE not in columns:
        return np.ones(len(columns.raw), np.float32)
    values = plain(columns.column(NEGATIVE_RATE))
    rates, unreadable = parse_numbers(values)
    bad = unreadable | (rates < np.finfo(np.float32).tiny) | (rates > 1)
    columns.reject(NEGATIVE_RATE, bad, "a rate is above 0 and at most 1, not {}", values)
    return np.where(np.isnan(rates) | bad, 1, rates).astype(np.float32)
