"""The columns of encoded examples.

- An id feature is a list of int64. A sequence also has its positions, under `positions_name`.
- A numeric feature is a float32, or a list of `size` of them.
- For retrieval, each raw column of the item is bytes, under `kept_name`.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from monolith_torch.errors import InputError
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.values import LABEL_DELAY, is_text
from monolith_torch.features.ragged import Ragged, one_array
from monolith_torch.features.specs import Id, IdSpec, Number, NumberSpec, Spec

_POSITIONS, _KEPT = "positions:", "kept:"
_STACKED_VALUES = 1 << 18  # about what stays in the processor's cache


def positions_name(sequence: str) -> str:
    return _POSITIONS + sequence


def kept_name(column: str) -> str:
    return _KEPT + column


def encode_features(
    columns: RawColumns, ids: Sequence[IdSpec], numbers: Sequence[NumberSpec], sequences: Iterable[str]
) -> dict[str, pa.Array]:
    ready = _encode_alike(columns, [*ids, *numbers])
    for spec in ids:
        own = ready[spec.name] if spec.name in ready else _ids(spec, columns)
        columns.ids[spec.name] = own.with_positions() if spec.name in sequences else own
    encoded = {name: own.to_arrow() for name, own in columns.ids.items()}
    for name in sequences:
        own = columns.ids[name]
        assert own.positions is not None
        encoded[positions_name(name)] = Ragged(own.positions, own.offsets).to_arrow()
    for number in numbers:
        values = ready[number.name] if number.name in ready else encode_numbers(number, columns)
        flat = pa.array(values.reshape(-1))
        encoded[number.name] = (
            flat if number.size == 1 else pa.FixedSizeListArray.from_arrays(flat, number.size)
        )
    return encoded


def encode_numbers(spec: NumberSpec, columns: RawColumns) -> np.ndarray:
    """Run a numeric spec, and check its result: finite float32 of shape `[rows, size]`."""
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
    """Hash the values of features and labels. Saved runs identify their data by it, so it must not change."""
    total = 0
    for name, column in zip(examples.column_names, examples.columns, strict=True):
        if not name.startswith(_POSITIONS) and column.type != pa.large_binary() and name != LABEL_DELAY:
            values = one_array(column).flatten() if pa.types.is_nested(column.type) else column
            total = zlib.crc32(values.to_numpy().data, total)
    return total


def _encode_alike(columns: RawColumns, specs: Iterable[Spec]) -> dict[str, Any]:
    """Encode similar ids and numbers as one stacked column, to save the cost and GIL time of each call."""
    raw, schema, groups = columns.raw, columns.raw.schema, defaultdict(list)
    for spec in specs:
        if (type(spec) is Id or type(spec) is Number) and (at := schema.get_field_index(spec.column)) >= 0:
            column = raw.column(at)
            is_numeric = pa.types.is_integer(kind := column.type) or pa.types.is_floating(kind)
            if is_numeric or (isinstance(spec, Id) and is_text(kind)):
                how = (spec.transform, spec.center, spec.scale) if isinstance(spec, Number) else ()
                groups[kind, how].append((spec, column))
    encoded: dict[str, Any] = {}
    count = _STACKED_VALUES // len(raw) if len(raw) else 0
    for group in groups.values() if count > 1 else ():
        for start in range(0, len(group) - 1, count):
            encoded |= _encode_stack(group[start : start + count], len(raw), columns.id_rules)
    return encoded


def _encode_stack(
    alike: Sequence[tuple[Id | Number, pa.ChunkedArray]], rows: int, id_rules: int
) -> dict[str, Any]:
    """Return nothing if a value is bad, so that the columns are read one by one and the error names one."""
    first, names = alike[0][0], [spec.name for spec, _ in alike]
    try:
        values = pa.concat_arrays([chunk for _, column in alike for chunk in column.chunks])
    except (pa.ArrowInvalid, pa.ArrowCapacityError):  # more text than one array holds
        return {}
    stack = RawColumns(pa.Table.from_arrays([values], [first.column]), id_rules)
    parts: Iterable[Any]
    if isinstance(first, Id):
        parts = first.encode(stack).split(rows)
    else:
        parts = encode_numbers(first, stack).reshape(-1, rows, 1)
    return {} if stack.has_faults else dict(zip(names, parts, strict=True))


def _ids(spec: IdSpec, columns: RawColumns) -> Ragged:
    ids = spec.encode(columns)
    if not isinstance(ids, Ragged) or len(ids) != len(columns) or ids.offsets[-1] != len(ids.ids):
        raise InputError(f"feature {spec.name!r} must give a Ragged with ids for each of {len(columns)} rows")
    return ids
