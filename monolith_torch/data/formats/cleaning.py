"""Applying a dialect to a file's values: missing-value words, units and number separators."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.data.formats.dialect import Dialect
from monolith_torch.data.formats.parsed import ColumnSelection
from monolith_torch.features import BadValueError
from monolith_torch.features.columns.raw import match_columns, show
from monolith_torch.features.columns.values import MISSING, may_hold, parse_numbers, plain
from monolith_torch.features.ragged import one_array

_TEXT = (pa.string(), pa.large_string())
_NUMBER_OR_NONE = rf"(?i)^(-?\d+(\.\d+)?(e[+-]\d+)?|{'|'.join(map(re.escape, MISSING))})$"


def cleaned(table: pa.Table, wanted: ColumnSelection, dialect: Dialect) -> pa.Table:
    if not dialect.changes_values:
        return table
    roles = match_columns(table.column_names, [*wanted.columns, *wanted.numeric])
    numeric = {roles[name]: name for name in wanted.numeric if name in roles}
    for place, (name, values) in enumerate(zip(table.column_names, table.columns, strict=True)):
        values = pa.chunked_array([plain(one_array(values))])
        values = _without_missing(values, dialect.missing) if dialect.missing else values
        if name in numeric and values.type in _TEXT:
            values = plain_numbers(numeric[name], values, dialect)
        table = table.set_column(place, name, values)
    return table


def _without_missing(values: pa.ChunkedArray, words: Sequence[str]) -> pa.ChunkedArray:
    if values.type in _TEXT:
        is_missing = pc.is_in(pc.utf8_trim_whitespace(values), pa.array(words, values.type))
    elif pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        numbers = pa.array(parse_numbers(pa.array(words))[0])
        is_missing = pc.is_in(values.cast(pa.float64(), safe=False), numbers)
    else:
        return values
    return pc.if_else(is_missing, None, values)


def plain_numbers(name: str, texts: pa.ChunkedArray, dialect: Dialect) -> pa.ChunkedArray:
    """Strip units and separators. Text that does not fit the dialect is left for the feature to reject."""
    if dialect.units:
        units = "|".join(map(_literally, sorted(dialect.units, key=len, reverse=True)))
        sides = rf"^[\s\p{{Zs}}]*([+(-]?)(?:{units})?[\s\p{{Zs}}]*(.*?)[\s\p{{Zs}}]*(?:{units})?\s*$"
        is_amount = pc.match_substring_regex(texts, r"\d")
        texts = pc.if_else(is_amount, pc.replace_substring_regex(texts, sides, r"\1\2"), texts)
    if dialect.thousands:
        mark = r"\p{Zs}" if dialect.thousands.isspace() else _literally(dialect.thousands)
        grouped = (
            rf"^[^\d\[]*[1-9]\d{{0,2}}({mark}\d{{2,3}})*{mark}\d{{3}}({_literally(dialect.decimal)}\d*)?\D*$"
        )
        is_grouped = pc.match_substring_regex(texts, grouped)
        texts = pc.if_else(is_grouped, pc.replace_substring_regex(texts, mark, ""), texts)
    if dialect.decimal == ",":
        row = pc.index(pc.match_substring_regex(texts, r"^\s*[+-]?[\d,]*\.[\d.,]*\s*$"), True).as_py()
        if row >= 0:
            advice = "" if dialect.thousands else "; for points between thousands, set data.thousands=."
            raise BadValueError(
                name, row, f"{show(texts[row].as_py())} has a point, but data.decimal is ','{advice}"
            )
        is_parted = pc.match_substring_regex(texts, r"[;|]|\d\s+-?\d")
        is_list = pc.and_not(pc.starts_with(texts, "["), is_parted)  # whose commas part its items
        texts = pc.if_else(is_list, texts, pc.replace_substring(texts, ",", "."))
    return texts


def _literally(text: str) -> str:
    """Escape text for RE2, which rejects some of the escapes of `re.escape`."""
    return re.sub(r"[^\w]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)


def refuse_floats(name: str, ids: pa.ChunkedArray) -> None:
    """Raise if the ids are all numbers and some have fractions, which suggests they were saved as floats."""
    if not (may_hold(ids, ".") and pc.any(pc.match_substring(ids, ".")).as_py()):
        return
    row = pc.index(pc.match_substring_regex(ids, r"\.\d*[1-9eE]"), True).as_py()
    if row >= 0 and pc.all(pc.match_substring_regex(ids, _NUMBER_OR_NONE)).as_py():
        fix = (
            f"store ids as integers or text or, if these are names, declare {{name: {name}, decimals: true}}"
        )
        raise BadValueError(name, row, f"{show(ids[row].as_py())} is a float, not an id: {fix}")
