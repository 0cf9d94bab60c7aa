"""Vectors from columns of lists, or of text such as "[0.5, -1]", "[0.5 -1. ]" or "0.5|-1"."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.features.columns.lists import lengths_of, singleton_lists
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.values import (
    LARGEST,
    MISSING,
    as_text,
    is_list,
    is_text,
    parse_numbers,
    plain,
)
from monolith_torch.features.ragged import offsets_of

ANY_DELIMITER = ""  # stands for `_SEPARATOR`, where a bag has a delimiter of its own
_SEPARATOR = r"\s*[,;|]\s*|\s+"


def read_vectors(columns: RawColumns, name: str, size: int) -> np.ndarray:
    """Float32 [rows, size]. A missing value, or an empty list, is zeros."""
    lists = _as_lists(plain(columns.column(name)))
    lengths = lengths_of(lists)
    whole = lengths == size
    reason = f"the vector has {{}} numbers, and its size is {size}"
    columns.reject(name, ~whole & (lengths > 0), reason, pa.array(lengths))

    items = plain(pc.list_flatten(lists))
    is_single = items.type == pa.float32()
    numbers = items.to_numpy(zero_copy_only=False) if is_single else parse_numbers(items)[0]
    finite = np.abs(numbers) <= LARGEST
    columns.reject(name, ~finite, "a vector holds finite 32-bit numbers, not {}", items, offsets_of(lengths))

    vectors = np.zeros((len(lists), size), np.float32)
    vectors[whole] = np.where(finite, numbers, 0)[np.repeat(whole, lengths)].reshape(-1, size)
    return vectors


def size_of(values: pa.Array) -> int:
    """Return the length of the first vector that is not empty, or 0."""
    lengths = lengths_of(_as_lists(plain(values)))
    return int(lengths[(lengths > 0).argmax()]) if len(lengths) else 0


def split_numbers(values: pa.Array) -> pa.Array:
    text = pc.ascii_trim(as_text(values), "[](){} \t\r\n")
    missing = pc.is_in(pc.ascii_lower(text), pa.array(MISSING, text.type))
    return pc.split_pattern_regex(pc.if_else(missing, None, text), _SEPARATOR)


def _as_lists(values: pa.Array) -> pa.Array:
    if is_list(values.type):
        return values
    return split_numbers(values) if is_text(values.type) else singleton_lists(values)
