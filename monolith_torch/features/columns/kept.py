"""Raw values as bytes for a catalogue: text, or a vector's floats. Features read them like the originals.

A catalogue stores raw and not encoded values, so that another model can encode its items in its own way.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.features.columns.ids import exact_limit, read_bags
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.values import as_text, is_text, plain
from monolith_torch.features.columns.vectors import read_vectors
from monolith_torch.features.ragged import Ragged, offsets_of


def keep_text(columns: RawColumns, name: str, delimiter: str | None) -> pa.Array:
    """A missing value is empty. A list is its ids between delimiters, since an integer is its own id."""
    values = plain(columns.column(name))
    if is_text(values.type):
        values = pc.ascii_trim_whitespace(as_text(values))
    elif pa.types.is_nested(values.type):
        bags = read_bags(columns, name) if delimiter else Ragged(np.empty(0), np.zeros(len(values) + 1))
        texts = bags.to_arrow().view(pa.large_list(pa.uint64())).cast(pa.large_list(pa.large_string()))
        values = pc.binary_join(texts, pa.scalar(delimiter or "", pa.large_string()))
    elif pa.types.is_floating(values.type):
        numbers = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
        is_whole = (np.abs(numbers) < exact_limit(np.float64)) & (numbers == np.floor(numbers))
        whole = pa.array(np.where(is_whole, numbers, 0).astype(np.int64)).cast(pa.large_string())
        values = pc.if_else(is_whole, whole, pa.array(numbers, from_pandas=True).cast(pa.large_string()))
    return values.cast(pa.large_string()).view(pa.large_binary()).fill_null(b"")


def keep_vectors(columns: RawColumns, name: str, size: int) -> pa.Array:
    vectors = read_vectors(columns, name, size)
    has = np.count_nonzero(vectors, axis=1) > 0
    return from_bytes(vectors[has], offsets_of(has) * size * vectors.itemsize)


def restored(kept: pa.Array, is_vector: bool) -> pa.Array:
    """Convert stored bytes back to a raw column."""
    if not is_vector:
        return kept.view(pa.large_string())
    data, offsets = to_bytes(kept)
    return pa.LargeListArray.from_arrays(offsets // 4, pa.array(data.view(np.float32)))


def from_bytes(data: np.ndarray, offsets: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def to_bytes(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return copies of a binary array's bytes and of its offsets, which start at 0."""
    if not len(values):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    _, bounds, data = values.buffers()
    offsets = np.frombuffer(bounds, np.int64, len(values) + 1, 8 * values.offset)
    return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]].copy(), offsets - offsets[0]
