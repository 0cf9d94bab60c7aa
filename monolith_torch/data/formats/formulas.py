"""Protection against CSV injection: text that a spreadsheet would run as a formula gets an apostrophe."""

import pyarrow as pa
import pyarrow.compute as pc

# A sign alone is no formula. Spreadsheets in East Asia take the full-width characters too.
_START = r"\s*([=@\x{ff1d}\x{ff20}]|[+\-\x{ff0b}\x{ff0d}]\s*\S)"
# With either decimal mark, and with any separator of thousands.
_NUMBER = r"(?i)^\s*[+-](([.,]?\d[\d.,]*)(e[+-]?\d+)?%?|inf|infinity|nan)\s*$"


def escaped(values: pa.Array) -> tuple[pa.Array, int]:
    """The values, and how many of them were changed."""
    if pa.types.is_binary(values.type) or pa.types.is_large_binary(values.type):
        values = values.cast(pa.large_string())
    if not (pa.types.is_string(values.type) or pa.types.is_large_string(values.type)):
        return values, 0
    is_formula = _is_formula(values)
    if not (count := is_formula.true_count):
        return values, 0
    return pc.if_else(is_formula, pc.utf8_replace_slice(values, 0, 0, "'"), values), count


def unescaped(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Undo `escaped`, so that an id which passed through a CSV file matches the one in a request."""
    is_marked = pc.starts_with(texts, "'")
    if not pc.any(is_marked).as_py():
        return texts
    rest = pc.utf8_slice_codeunits(texts, 1)
    return pc.if_else(pc.and_(is_marked, _is_formula(rest)), rest, texts)


def _is_formula(texts: pa.Array | pa.ChunkedArray) -> pa.Array:
    starts = pc.match_substring_regex(texts, f"^{_START}")
    if not pc.any(starts).as_py():
        return starts
    return pc.and_not(starts, pc.match_substring_regex(texts, _NUMBER))
