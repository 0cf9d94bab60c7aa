"""Columns of JSON text: making them from Arrow's types, and parsing them."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.data.kafka.records import to_json
from monolith_torch.extras import needs_extra
from monolith_torch.features.columns.lists import lengths_of
from monolith_torch.features.columns.values import plain, to_mask
from monolith_torch.features.ragged import offsets_of, one_array

with needs_extra("kafka"):
    import orjson

STRING = pa.large_string()


def joined(*parts: str | pa.Array) -> pa.Array:
    """Row by row. Null where any part is."""
    texts = [pa.scalar(part, STRING) if isinstance(part, str) else part for part in (*parts, "")]
    return pc.binary_join_element_wise(*texts)


def packed(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of large strings, and each one's bounds in them."""
    _, bounds, data = (memoryview(buffer or b"").toreadonly() for buffer in texts.buffers())
    return np.frombuffer(data, np.uint8), np.frombuffer(bounds, np.int64)[texts.offset :][: len(texts) + 1]


def as_lines(texts: pa.Array) -> memoryview:
    data, bounds = packed(joined(texts, "\n"))
    return data[bounds[0] : bounds[-1]].data


def parsed(texts: pa.Array) -> list[Any]:
    return list(map(orjson.loads, texts.fill_null("null").to_pylist()))


def dumped(value: Any) -> str:
    return to_json(value).decode()


def dumped_numbers(numbers: np.ndarray) -> pa.Array:
    """Spelled as `to_json` spells them, which Arrow does not."""
    listed = orjson.dumps(np.ascontiguousarray(numbers, np.float64), option=orjson.OPT_SERIALIZE_NUMPY)
    return pc.split_pattern(pa.array([listed[1:-1]], STRING), ",").values[: len(numbers)]


def dumped_rows(table: pa.Table) -> pa.Array:
    """`to_json` of each row."""
    return _objects(dict(zip(table.column_names, map(one_array, table.columns), strict=True)))


def _objects(fields: dict[str, pa.Array]) -> pa.Array:
    parts = [part for name, values in fields.items() for part in (",", f"{dumped(name)}:", _dumped(values))]
    return joined("{", *parts[1:], "}")


def _dumped(values: pa.Array) -> pa.Array:
    values = plain(values) if pa.types.is_dictionary(values.type) else values
    kind = values.type
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        texts = values.cast(STRING)
    elif pa.types.is_floating(kind):
        texts = dumped_numbers(values.to_numpy(zero_copy_only=False))
    elif kind in (pa.string(), STRING):
        texts = joined('"', values.cast(STRING), '"')
        if (escaped := to_mask(pc.match_substring_regex(values, r'["\\\x00-\x1f]'))).any():
            texts = pc.replace_with_mask(texts, escaped, _one_by_one(values.filter(escaped)))
    elif pa.types.is_timestamp(kind) and kind.tz in (None, "UTC"):
        texts = joined('"', _times(values), '+00:00"' if kind.tz else '"')
    elif isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        bounds = offsets_of(lengths_of(values))
        items = pa.LargeListArray.from_arrays(bounds, _dumped(values.flatten()))
        texts = joined("[", pc.binary_join(items, pa.scalar(",", STRING)), "]")
    elif pa.types.is_struct(kind) and kind.num_fields:
        texts = _objects(dict(zip(kind.names, values.flatten(), strict=True)))
    else:
        return _one_by_one(values)
    return pc.if_else(values.is_valid(), texts, "null") if values.null_count else texts


def _times(values: pa.Array) -> pa.Array:
    """As Python spells them: with no empty fraction, and with a T unless they are pandas' nanoseconds."""
    is_fine = values.type.unit == "ns"
    texts = values.cast(pa.timestamp("ns" if is_fine else "us")).cast(STRING)
    for ending, cut in [(".000000000", 10), (".000000", 7), *[("000", 3)] * is_fine]:
        texts = pc.if_else(pc.ends_with(texts, ending), pc.utf8_slice_codeunits(texts, 0, -cut), texts)
    return texts if is_fine else pc.replace_substring(texts, " ", "T")


def _one_by_one(values: pa.Array) -> pa.Array:
    return pa.array(map(to_json, values.to_pylist()), STRING, size=len(values))
