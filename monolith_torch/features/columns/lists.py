"""The items of a bag: from a list, an object, delimited text, or a list that was printed into a cell."""

import ast
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.features.columns.values import MISSING, as_text, changed_where, plain, to_mask
from monolith_torch.features.ragged import offsets_of

_NUMBER = r"[+-]?\d+\.?\d*(?:[eE][+-]?\d+)?"
_NOTHING = "None|null|nan|NaN|<NA>"
_QUOTED = r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\""""
# NumPy 2 prints the items of a Python list as np.int64(7).
_ITEM = rf"(?:np\.\w+\()?(?:{_QUOTED}|{_NOTHING}|({_NUMBER}))\)?"
_ITEMS = rf"\s*(?:(?:{_ITEM}|\.\.\.)(?:\s*,\s*|\s+))*(?:{_ITEM}\s*)?"
_END = "\x1f"
_DAMAGED = r"^[^'\"]*(\.\d*[1-9]|\d\.?[eE])|[\s,]\.\.\.[\s,]+[^'\"]*(['\"][^'\"]*['\"][^'\"]*)*$"


def is_printed_list(texts: pa.Array, brackets: str = r"\[({") -> np.ndarray:
    """Which texts are lists as JSON, Python or NumPy print them. A word such as "[deleted]" is not."""
    texts = as_text(texts)
    if not pc.match_substring_regex(texts, rf"^\s*[{brackets}]").true_count:
        return np.zeros(len(texts), bool)
    return to_mask(pc.match_substring_regex(texts, rf"(?s)^\s*[{brackets}]{_ITEMS}[\])}}]\s*$"))


def holds_printed_lists(texts: pa.Array) -> bool:
    """Whether all the values that are not missing, and at least one, are lists in square brackets."""
    if not (np.frombuffer(texts.buffers()[2] or b"", np.uint8) == ord("[")).any():
        return False
    texts = as_text(texts)
    is_missing = to_mask(pc.is_in(pc.ascii_lower(texts.fill_null("")), pa.array(MISSING, texts.type)))
    return bool((is_printed_list(texts, r"\[") | is_missing).all() and not is_missing.all())


def split_text(texts: pa.Array, delimiter: str) -> tuple[pa.Array, np.ndarray]:
    """Split each text into a list. Also flag the lists that lost ids in printing, as floats or to "..."."""
    texts = as_text(texts)
    is_list = is_printed_list(texts)
    others = pc.if_else(is_list, None, texts) if is_list.any() else texts
    if delimiter.strip() == "," and pc.starts_with(others, "[").true_count:  # Spark and DuckDB quote no words
        others = pc.replace_substring_regex(others, r"^\[([^\[\]]*)\]$", r"\1")
    lists = pc.split_pattern(others, delimiter)
    if not is_list.any():
        return lists, is_list
    printed, is_damaged = texts.filter(is_list), is_list.copy()
    is_damaged[is_list] = to_mask(pc.match_substring_regex(printed, _DAMAGED))
    places = np.where(is_list, len(lists) + is_list.cumsum() - 1, np.arange(len(lists)))
    return pa.concat_arrays([lists, _parsed(printed).cast(lists.type)]).take(places), is_damaged


def _parsed(printed: pa.Array) -> pa.Array:
    inner = pc.ascii_trim_whitespace(pc.utf8_slice_codeunits(pc.ascii_trim_whitespace(printed), 1, -1))
    if not pc.match_substring_regex(inner, r"[^\d\s,-]").true_count:  # integers need no captures
        spaced = pc.ascii_trim_whitespace(pc.replace_substring(inner, ",", " "))
        return pc.ascii_split_whitespace(pc.if_else(pc.equal(spaced, ""), None, spaced))
    ended = pc.replace_substring_regex(inner, rf"(?s){_ITEM}\s*,?\s*", rf"\1\2\3{_END}")
    lists = pc.split_pattern(
        pc.if_else(pc.equal(ended, ""), None, pc.utf8_slice_codeunits(ended, 0, -1)), _END
    )
    # NumPy prints a whole float as "7.".
    items = pc.list_flatten(lists)
    if pc.match_substring_regex(inner, r"^[^'\"]*\d\.(\s|,|$)").true_count:
        items = pc.replace_substring_regex(items, r"^(-?\d+)\.$", r"\1")
    if (is_escaped := pc.match_substring(items, "\\")).true_count:
        items = changed_where(items, is_escaped, _unescaped)
    return pa.LargeListArray.from_arrays(offsets_of(lengths_of(lists)), items)


def _unescaped(item: str) -> str:
    for parse, quote in ((json.loads, '"'), (ast.literal_eval, "'"), (ast.literal_eval, '"')):
        try:
            return parse(quote + item + quote).encode().decode()
        except (ValueError, SyntaxError):
            continue
    return item


def pairs(objects: pa.Array) -> pa.Array:
    """The text "name=value" for each field of a struct or a map, and null for one that has no value."""
    if pa.types.is_map(objects.type):
        entries = objects.cast(pa.list_(objects.type.field(0)))
        names, values = map(_spelled, pc.list_flatten(entries).flatten())
        lengths = lengths_of(entries)
    else:
        fields, rows = len(objects.type), len(objects)
        order = np.arange(fields * rows).reshape(fields, rows).T.ravel()
        names = pa.array(objects.type.names, pa.large_string()).take(np.tile(np.arange(fields), rows))
        values = pa.concat_arrays(list(map(_spelled, objects.flatten()))).take(order)
        lengths = np.full(rows, fields)
    items = pc.binary_join_element_wise(names, pc.utf8_trim_whitespace(values), pa.scalar("=", names.type))
    return pa.LargeListArray.from_arrays(offsets_of(lengths), items)


def holds_objects(kind: pa.DataType) -> bool:
    """Whether `pairs` takes it."""
    if pa.types.is_map(kind):
        return not pa.types.is_nested(kind.item_type)
    return pa.types.is_struct(kind) and len(kind) > 0 and not any(pa.types.is_nested(f.type) for f in kind)


def _spelled(values: pa.Array) -> pa.Array:
    return plain(values).cast(pa.large_string())


def singleton_lists(values: pa.Array) -> pa.Array:
    """Wrap each value in a list of one item. A missing value becomes a null list."""
    is_missing = to_mask(values.is_null(nan_is_null=True))
    return pa.LargeListArray.from_arrays(
        offsets_of(~is_missing), values.filter(~is_missing), mask=pa.array(is_missing)
    )


def lengths_of(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy()
