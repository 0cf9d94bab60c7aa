"""What each feature puts among the columns of encoded examples.

an id feature    a list of int64
a sequence       that, and under `positions_name` a list with the position of each id
a number         a float32, or a list of `size` of them
"""

import zlib
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa

from monolith_torch.errors import InputError
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.ragged import Ragged, one_array
from monolith_torch.features.specs import IdSpec, NumberSpec

_POSITIONS = "positions:"


def positions_name(sequence: str) -> str:
    return _POSITIONS + sequence


def encode_features(
    columns: RawColumns, ids: Iterable[IdSpec], numbers: Iterable[NumberSpec], sequences: Iterable[str]
) -> dict[str, pa.Array]:
    for spec in ids:
        own = _ids(spec, columns)
        columns.ids[spec.name] = own.with_positions() if spec.name in sequences else own
    encoded = {name: own.to_arrow() for name, own in columns.ids.items()}
    for name in sequences:
        own = columns.ids[name]
        assert own.positions is not None
        encoded[positions_name(name)] = Ragged(own.positions, own.offsets).to_arrow()
    for number in numbers:
        values = encode_numbers(number, columns)
        flat = pa.array(values.reshape(-1))
        encoded[number.name] = (
            flat if number.size == 1 else pa.FixedSizeListArray.from_arrays(flat, number.size)
        )
    return encoded


def encode_numbers(spec: NumberSpec, columns: RawColumns) -> np.ndarray:
    """Finite float32 [rows, size], whatever the spec's own code does."""
    with np.errstate(over="ignore"):
        values = np.asarray(spec.encode(columns), np.float32)
    shape = (len(columns), spec.size)
    if shape not in (values.shape, (*values.shape, 1)):
        raise InputError(
            f"feature {spec.name!r} must give numbers as {list(shape)}, not {list(values.shape)}"
        )
    values = values.reshape(shape)
    if not (finite := np.isfinite(values)).all():
        largest = np.abs(np.where(np.isnan(values), 0, values)).max(axis=1)
        columns.reject(spec.name, np.isinf(largest), "{} is not a finite 32-bit number", pa.array(largest))
        values = np.where(finite, values, 0)
    return values


def stack_numbers(examples: pa.Table, places: Mapping[str, slice]) -> np.ndarray:
    """The columns that `places` names, side by side as float32 [rows, width]."""
    values = np.empty((len(examples), max((place.stop for place in places.values()), default=0)), np.float32)
    for name, place in places.items():
        if (size := place.stop - place.start) == 1:
            values[:, place.start] = examples.column(name).to_numpy()
        else:
            values[:, place] = one_array(examples.column(name)).flatten().to_numpy().reshape(-1, size)
    return values


def checksum(examples: pa.Table) -> int:
    """Of the values, less the positions. A resumed run knows its data by this, so it must not change."""
    total = 0
    for name, column in zip(examples.column_names, examples.columns, strict=True):
        if not name.startswith(_POSITIONS):
            values = one_array(column).flatten() if pa.types.is_nested(column.type) else column
            total = zlib.crc32(values.to_numpy().data, total)
    return total


def _ids(spec: IdSpec, columns: RawColumns) -> Ragged:
    ids = spec.encode(columns)
    if not isinstance(ids, Ragged) or len(ids) != len(columns) or ids.offsets[-1] != len(ids.ids):
        raise InputError(f"feature {spec.name!r} must give a Ragged with ids for each of {len(columns)} rows")
    return ids
