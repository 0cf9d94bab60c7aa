"""JSON records as raw columns, with no Python object for a record and little need of the GIL."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.data.kafka.records import Unreadable, parse_records
from monolith_torch.extras import needs_extra
from monolith_torch.features import Features
from monolith_torch.features.columns.nested import roots_of
from monolith_torch.features.ragged import offsets_of
from monolith_torch.kernels.records.json_fields import FLAG, FLOAT, INTEGER, NULL, TEXT, find_fields

with needs_extra("kafka"):
    import orjson

_CASTS = {INTEGER: pa.int64(), FLOAT: pa.float64(), FLAG: pa.bool_()}


@dataclass(frozen=True)
class PackedValues:
    """Records' values in one buffer. `bounds` has each one's start and stop, and `reasons` the bad ones."""

    data: bytes
    bounds: np.ndarray
    reasons: dict[int, str]

    @classmethod
    def of(cls, values: Sequence[bytes | None]) -> Self:
        reasons = {row: value.reason for row, value in enumerate(values) if isinstance(value, Unreadable)}
        filled = [value or b"" for value in values]
        ends = offsets_of(np.fromiter(map(len, filled), np.int64))
        return cls(b"".join(filled), np.column_stack([ends[:-1], ends[1:]]), reasons)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        reasons: dict[int, str] = {}
        bounds, size, rows = [np.empty((0, 2), np.int64)], 0, 0
        for part in parts:
            bounds.append(part.bounds + size)
            reasons |= {rows + row: reason for row, reason in part.reasons.items()}
            size, rows = size + len(part.data), rows + len(part.bounds)
        return cls(b"".join(part.data for part in parts), np.concatenate(bounds), reasons)

    def parse(self, rows: np.ndarray) -> tuple[list[dict[str, Any]], dict[int, str]]:
        """Those of `rows` that are JSON objects, and what is wrong with each of the others."""
        records, faults = parse_records([self.data[start:stop] for start, stop in self.bounds[rows].tolist()])
        reasons = {(row := int(rows[place])): self.reasons.get(row, why) for place, why in faults.items()}
        return [record for place, record in enumerate(records) if place not in faults], reasons


def tabulate_json(values: PackedValues, features: Features) -> tuple[pa.Table, dict[int, str]]:
    """`features.tabulate` of the values that are JSON objects, and what is wrong with each of the others."""
    names, rows = features.readable_columns(), len(values.bounds)
    roots = {root for name in names for root in roots_of(name)}
    ordered, kinds, spans, is_sure = scan(
        np.frombuffer(values.data, np.uint8), values.bounds, {*names, *roots}
    )
    is_nested = any(kinds[ordered.index(root)].any() for root in roots)
    rare, reasons = values.parse(np.flatnonzero(~is_sure))
    if reasons:
        kinds, spans = kinds[:, is_sure], spans[:, is_sure]
    # A subclass's own `tabulate` may read any field.
    if rare or is_nested or not kinds.any() or type(features).tabulate is not Features.tabulate:
        records, reasons = values.parse(np.arange(rows))
        return features.tabulate(records), reasons
    found = {name: (kinds[at], spans[at]) for at, name in enumerate(ordered) if kinds[at].any()}
    columns = {name: _column(values.data, *found[name]) for name in names if name in found}
    return features.tabulate(columns), reasons


def scan(
    data: np.ndarray, bounds: np.ndarray, names: Iterable[str], *, others: bool = False
) -> tuple[list[str], np.ndarray, np.ndarray, np.ndarray]:
    """The names in order, and what `find_fields` gives for them and, in a last place, for `others`."""
    # A zero would end the name. No record has either byte but as an escape.
    keys = sorted((name.encode().replace(b"\0", b"\1"), name) for name in set(names))
    padded = np.array([key for key, _ in keys], f"S{max(len(key) for key, _ in keys) + 1}")
    shape = (len(keys) + others, len(bounds))
    kinds, spans, is_sure = (
        np.empty(shape, np.uint8),
        np.empty((*shape, 2), np.int64),
        np.empty(shape[1], bool),
    )
    find_fields(data, bounds, padded.view(np.uint8).reshape(len(keys), -1), kinds, spans, is_sure)
    return [name for _, name in keys], kinds, spans, is_sure


def _column(data: bytes, kinds: np.ndarray, spans: np.ndarray) -> pa.Array | list[Any]:
    """Values of one simple kind are read by Arrow, and any others become Python's."""
    kind = int(np.bitwise_or.reduce(kinds)) & ~NULL
    has_none = kinds <= NULL
    if kind == TEXT:
        return gather(data, spans + np.where(has_none[:, None], 0, [1, -1]), has_none).cast(pa.string())
    tokens = gather(data, spans, has_none)
    if kind in _CASTS:
        try:
            return tokens.cast(_CASTS[kind])
        except pa.ArrowInvalid:
            pass  # an integer past 64 bits
    listed = pa.LargeListArray.from_arrays([0, len(tokens)], tokens.fill_null("null"))
    return orjson.loads(f"[{pc.binary_join(listed, pa.scalar(',', tokens.type))[0].as_py()}]")


def gather(data: bytes | np.ndarray, spans: np.ndarray, has_none: np.ndarray) -> pa.Array:
    """Copy the spans into an array. As Arrow offsets, they give the even items, and the gaps the odd ones."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(spans)), pa.py_buffer(data)]
    pieces = pa.Array.from_buffers(pa.large_string(), spans.size - 1, buffers)
    return pieces.take(pa.array(np.arange(0, spans.size, 2), mask=has_none if has_none.any() else None))
