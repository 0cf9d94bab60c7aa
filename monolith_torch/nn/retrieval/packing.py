"""An item's kept columns as one blob: the length of each, and then their bytes. All empty, it is empty."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.errors import InputError
from monolith_torch.features.columns.kept import from_bytes, to_bytes
from monolith_torch.features.ragged import offsets_of
from monolith_torch.table.memory.blobs import Blobs

_NOTHING = pa.scalar(b"", pa.large_binary())


def lengths_in(values: pa.Array) -> np.ndarray:
    return pc.binary_length(values).to_numpy()


def to_blobs(columns: Sequence[pa.Array]) -> Blobs:
    lengths = np.column_stack(list(map(lengths_in, columns))).astype("<u4")
    has = np.count_nonzero(lengths, axis=1) > 0
    heads = from_bytes(lengths[has], offsets_of(has) * 4 * len(columns))
    return Blobs(*to_bytes(pc.binary_join_element_wise(heads, *columns, _NOTHING)))


def from_blobs(blobs: Blobs | None, names: Sequence[str], rows: int) -> dict[str, pa.Array]:
    if blobs is None or not len(blobs.data):
        return dict.fromkeys(names, pa.repeat(_NOTHING, rows))
    head, starts, has = 4 * len(names), blobs.offsets[:-1], blobs.lengths > 0
    lengths = np.zeros((rows, len(names)), np.int64)
    if (blobs.lengths[has] > head).all():
        lengths[has] = Blobs.gathered(blobs.data, starts, has * head).data.view("<u4").reshape(-1, len(names))
    if (lengths.sum(axis=1) + has * head != blobs.lengths).any():
        raise InputError(f"the catalogue's items do not have the columns {', '.join(names)}")
    places = (starts + head)[:, None] + lengths.cumsum(axis=1) - lengths
    parts = (Blobs.gathered(blobs.data, *pair) for pair in zip(places.T, lengths.T, strict=True))
    return {name: from_bytes(part.data, part.offsets) for name, part in zip(names, parts, strict=True)}


def repacked(blobs: Blobs, names: Sequence[str], places: Mapping[str, bool]) -> Blobs:
    """From the columns `names` to those of `places`, which says of each whether it is carried over."""
    rows = len(blobs.lengths)
    old = from_blobs(blobs, names, rows)
    return to_blobs([old[name] if is_kept else pa.repeat(_NOTHING, rows) for name, is_kept in places.items()])
