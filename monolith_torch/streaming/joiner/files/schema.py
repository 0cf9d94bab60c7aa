"""`InferredSchema` for records that are still text. Only what it has not met before is parsed."""

import io
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from monolith_torch.features.ragged import one_array
from monolith_torch.kernels.records.json_fields import FLAG, FLOAT, INTEGER, NULL
from monolith_torch.streaming.inferred_schema import InferredField, InferredSchema
from monolith_torch.streaming.joiner.files.fields import JsonField, JsonFields
from monolith_torch.streaming.joiner.files.json_text import as_lines, joined, parsed

_MOST_CELLS = 2 << 20
_PARSED_AT_ONCE = 10_000
_KINDS = {pa.bool_(): FLAG, pa.int64(): INTEGER, pa.float64(): INTEGER | FLOAT}


class JsonSchema(InferredSchema):
    def observe_json(self, records: pa.Array) -> None:
        """The records must be JSON objects."""
        if not self.columns:
            self.observe(parsed(records[:_PARSED_AT_ONCE]))
            records = records[_PARSED_AT_ONCE:]
        for part in self.parts(records):
            fields = JsonFields(part, self.columns)
            is_known = fields.is_sure & ~fields.has_others
            for name, field in fields.items():
                if (field := field.where(is_known)).has_value.any():
                    is_list = field.opens_with("[")
                    _observe(self.columns[name], field.where(is_list), is_list=True)
                    _observe(self.columns[name], field.where(~is_list), is_list=False)
            new = part.filter(~is_known)
            for start in range(0, len(new), _PARSED_AT_ONCE):
                self.observe(parsed(new.slice(start, _PARSED_AT_ONCE)))

    def parts(self, rows: pa.Array | pa.Table) -> Iterator[pa.Array | pa.Table]:
        """Slices that take little memory with a value for each column."""
        start = 0
        while len(part := rows.slice(start, _MOST_CELLS // max(1, len(self.columns)))):
            yield part
            start += len(part)

    def tabulate_json(self, records: pa.Array) -> tuple[pa.Table, dict[int, str]]:
        """`tabulate` of one of the `parts`."""
        fields = JsonFields(records, self.columns)
        if not fields.is_sure.all() or fields.has_others.any():
            return self.tabulate(parsed(records))
        misfits: dict[int, str] = {}
        arrays = []
        for name, column in self.columns.items():
            field = fields[name]
            if column.lists and column.scalars:
                fits = field.opens_with("[") == column.is_list
                misfits |= dict.fromkeys(
                    np.flatnonzero(field.has_value & ~fits).tolist(), column.misfit(name)
                )
                field = field.where(fits)
            arrays.append(_to_arrow(column, field))
        table = pa.table(arrays, list(self.columns))
        return table.take(np.delete(np.arange(len(table)), list(misfits))) if misfits else table, misfits


def _observe(column: InferredField, field: JsonField, is_list: bool) -> None:
    """Values that the type so far can hold are only counted, except for the least and the greatest."""
    if not (count := int(field.has_value.sum())):
        return
    kind = column.type_of(is_list)
    if kind == pa.string():
        column.scalars += count
    elif kind and (values := _read(field, kind)) is not None:
        ends = pc.min_max(values.flatten() if is_list else values).as_py().values()
        if any(type(end) is float and abs(end) >= 2**53 for end in ends):
            # It may be an integer that has been rounded.
            column.observe(parsed(field.json()))
        else:
            counts = column.lists + count * is_list, column.scalars + count * (not is_list)
            column.observe([list(ends)] if is_list else list(ends))
            column.lists, column.scalars = counts
    else:
        column.observe(parsed(field.json()))


def _to_arrow(column: InferredField, field: JsonField) -> pa.Array:
    kind = column.type_of(column.is_list)
    if kind == pa.string():
        texts = field.text().cast(kind)
        if (is_other := field.has_value & ~field.is_plain()).any():
            texts = pc.replace_with_mask(texts, is_other, _by_python(column, field.json().filter(is_other)))
        return texts
    values = kind and _read(field, kind)
    return _by_python(column, field.json()) if values is None else values


def _by_python(column: InferredField, texts: pa.Array) -> pa.Array:
    coded = texts.dictionary_encode()
    return column.to_arrow(parsed(coded.dictionary)).take(coded.indices)


def _read(field: JsonField, kind: pa.DataType) -> pa.Array | None:
    """None if they do not all have this type."""
    with suppress(pa.ArrowInvalid):
        if pa.types.is_list(kind):
            lines = as_lines(joined('{"v":', field.json().fill_null("null"), "}"))
            whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines))
            typed = pyarrow.json.ParseOptions(pa.schema({"v": kind}))
            return one_array(pyarrow.json.read_json(io.BytesIO(lines), whole, typed)["v"])
        if not np.bitwise_or.reduce(field.kinds) & ~np.uint8(NULL | _KINDS[kind]):
            return field.json().cast(kind)
    return None
