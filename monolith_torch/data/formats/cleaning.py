"""A file's text in the spelling that features read: no marks of missing values, units or thousands."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.data.formats.dialect import Dialect
from monolith_torch.features import BadValueError
from monolith_torch.features.columns.raw import show
from monolith_torch.features.columns.values import may_hold


def without_missing(texts: pa.ChunkedArray, dialect: Dialect) -> pa.ChunkedArray:
    is_missing = pc.is_in(pc.utf8_trim_whitespace(texts), pa.array(dialect.missing, texts.type))
    return pc.if_else(is_missing, None, texts)


def plain_numbers(name: str, texts: pa.ChunkedArray, dialect: Dialect) -> pa.ChunkedArray:
    """What does not fit the dialect is left as it is, for the feature to refuse."""
    if dialect.units:
        units = "|".join(map(_literally, sorted(dialect.units, key=len, reverse=True)))
        sides = rf"^[\s\p{{Zs}}]*([+(-]?)(?:{units})?[\s\p{{Zs}}]*(.*?)[\s\p{{Zs}}]*(?:{units})?\s*$"
        is_amount = pc.match_substring_regex(texts, r"\d")
        texts = pc.if_else(is_amount, pc.replace_substring_regex(texts, sides, r"\1\2"), texts)
    if dialect.thousands:
        mark = r"\p{Zs}" if dialect.thousands.isspace() else _literally(dialect.thousands)
        grouped = rf"^\D*[1-9]\d{{0,2}}({mark}\d{{2,3}})*{mark}\d{{3}}({_literally(dialect.decimal)}\d*)?\D*$"
        is_grouped = pc.match_substring_regex(texts, grouped)
        texts = pc.if_else(is_grouped, pc.replace_substring_regex(texts, mark, ""), texts)
    if dialect.decimal == ",":
        row = pc.index(pc.match_substring_regex(texts, r"^\s*[+-]?[\d,]*\.[\d.,]*\s*$"), True).as_py()
        if row >= 0:
            advice = "" if dialect.thousands else "; for points between thousands, set data.thousands=."
            raise BadValueError(
                name, row, f"{show(texts[row].as_py())} has a point, but data.decimal is ','{advice}"
            )
        texts = pc.replace_substring(texts, ",", ".")
    return texts


def _literally(text: str) -> str:
    """For RE2, which refuses some of Python's escapes."""
    return re.sub(r"[^\w]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)


def refuse_floats(name: str, ids: pa.ChunkedArray) -> None:
    """Text such as "1.5" is an id like any other, but a whole column of numbers with some is floats."""
    if not (may_hold(ids, ".") and pc.any(pc.match_substring(ids, ".")).as_py()):
        return
    row = pc.index(pc.match_substring_regex(ids, r"\.\d*[1-9eE]"), True).as_py()
    if row >= 0 and pc.all(pc.match_substring_regex(ids, r"^(-?\d+(\.\d+)?([eE][+-]\d+)?)?$")).as_py():
        fix = (
            f"store ids as integers or text or, if these are names, declare {{name: {name}, decimals: true}}"
        )
        raise BadValueError(name, row, f"{show(ids[row].as_py())} is a float, not an id: {fix}")
