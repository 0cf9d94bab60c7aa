"""Ids from columns of any type.

An integer that fits 64 bits is its own id, however it arrives. Any other text is hashed whole, less the
white space around it. A missing value, or empty text, is no id at all.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.features.columns.lists import holds_objects, lengths_of, pairs, split_text
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.spelling import tidied
from monolith_torch.features.columns.values import as_text, is_list, is_text, plain, to_mask
from monolith_torch.features.ragged import Ragged, offsets_of

FLOAT_ID = "{} is a float that is not exactly an integer: store ids as integers or text"
LIST_ID = "{} is not one id: only a bag or a sequence takes a list"
OBJECT_ID = "{} is not one id: name one of its fields after a dot, as in style.size, or make it a bag"
DAMAGED_LIST = "{} has lost ids, to floats or to '...': save the lists as JSON, or the file as Parquet"


def exact_limit(float_type: Any) -> float:
    """Return the magnitude from which this float type cannot represent every integer."""
    return 2.0 ** (np.finfo(float_type).nmant + 1)


def read_ids(columns: RawColumns, name: str) -> Ragged:
    """Read a column as single ids, in the same way as `Id`.

    Args:
        columns: The raw columns.
        name: The name of the column to read.

    Returns:
        One int64 id for each row, or none where the value is missing.

    Raises:
        InputError: If there is no such column. A bad value is recorded in `columns` instead.
    """
    return _ids(columns, name, plain(columns.column(name)), None)


def read_bags(columns: RawColumns, name: str, delimiter: str = "|") -> Ragged:
    """Read a column as lists of ids, in the same way as `Bag`.

    Args:
        columns: The raw columns.
        name: The name of the column to read.
        delimiter: The separator between ids in text.

    Returns:
        Any number of int64 ids for each row.

    Raises:
        InputError: If there is no such column. A bad value is recorded in `columns` instead.
    """
    items, groups = _items(columns, name, delimiter)
    return items if groups is None else items.merged(groups)


def read_sequences(columns: RawColumns, name: str, delimiter: str) -> Ragged:
    """As `read_bags`, with the position of each id."""
    items, groups = _items(columns, name, delimiter)
    if groups is None:
        return items.with_positions()
    bags = items.merged(groups)
    return Ragged(bags.ids, bags.offsets, np.repeat(groups[1:] - 1, bags.lengths) - items.rows)


def spellings(columns: RawColumns, name: str, delimiter: str | None) -> pa.Array | None:
    """Return a column's ids as text, for messages. With a `delimiter`, the column is read as bags."""
    values = plain(columns.column(name))
    if delimiter and is_text(values.type):
        values = split_text(values, delimiter)[0]
    values = plain(pc.list_flatten(values)) if is_list(values.type) else values
    try:
        return tidied(
            (values.cast(pa.int64()) if pa.types.is_floating(values.type) else values).cast(pa.large_string())
        )
    except pa.ArrowException:
        return None


def _items(columns: RawColumns, name: str, delimiter: str) -> tuple[Ragged, np.ndarray | None]:
    """Return the id of each item, and the offsets of each row's items, or None if each row is one item."""
    values = plain(columns.column(name))
    if holds_objects(values.type):
        values = pairs(values)
    if is_text(values.type):
        if columns.id_rules > 1:
            lists, is_damaged = split_text(values, delimiter)
            columns.reject(name, is_damaged, DAMAGED_LIST, values)
        else:
            lists = pc.split_pattern(values, delimiter)
        values, items = lists, pc.ascii_trim_whitespace(as_text(pc.list_flatten(lists)))
    elif is_list(values.type):
        items = plain(pc.list_flatten(values))
    else:
        return _ids(columns, name, values, None), None
    groups = offsets_of(lengths_of(values))
    return _ids(columns, name, items, groups), groups


def hash_text(values: pa.Array) -> Ragged:
    from monolith_torch.kernels.hashing.text_ids import text_ids

    if values.null_count:
        values = values.fill_null("")
    ids, offsets = np.empty(len(values), np.int64), np.zeros(len(values) + 1, np.int64)
    if len(values) == 0:
        return Ragged(ids, offsets)
    _, bounds, text = (memoryview(buffer or b"").toreadonly() for buffer in values.buffers())
    width = np.dtype(np.int32 if values.type in (pa.string(), pa.binary()) else np.int64)
    own_bounds = np.frombuffer(bounds, width, len(values) + 1, values.offset * width.itemsize)
    return Ragged(ids[: text_ids(np.frombuffer(text, np.uint8), own_bounds, ids, offsets)], offsets)


def _ids(columns: RawColumns, name: str, values: pa.Array, groups: np.ndarray | None) -> Ragged:
    kind = values.type
    if is_text(kind):
        return hash_text(tidied(values) if columns.id_rules > 1 else values)
    if pa.types.is_integer(kind):
        if values.null_count:
            return Ragged.where(to_mask(values.is_valid()), values.fill_null(0).to_numpy())
        return Ragged(values.to_numpy().astype(np.int64, copy=False), np.arange(len(values) + 1))
    if pa.types.is_floating(kind):
        numbers = values.to_numpy(zero_copy_only=False)
        exact = (np.abs(numbers) < exact_limit(numbers.dtype)) & (numbers == np.floor(numbers))
        columns.reject(name, ~exact & ~np.isnan(numbers), FLOAT_ID, values, groups)
        return Ragged.where(exact, numbers)
    if pa.types.is_nested(kind):
        columns.reject(
            name, to_mask(values.is_valid()), LIST_ID if is_list(kind) else OBJECT_ID, values, groups
        )
        return hash_text(pa.nulls(len(values), pa.string()))
    if pa.types.is_decimal(kind) and columns.id_rules > 1:
        # Arrow spells a zero with many decimals as 0E-10.
        return hash_text(pc.replace_substring_regex(values.cast(pa.large_string()), r"^0E[+-]\d+$", "0"))
    return hash_text(values.cast(pa.large_string()))
