"""One schema for tables whose columns differ in type, without changing what an id or a number is."""

from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.errors import InputError
from monolith_torch.features.columns.values import is_list, is_text
from monolith_torch.features.ragged import one_array


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    kinds: dict[str, set[pa.DataType]] = {}
    for schema in schemas:
        if len(set(schema.names)) < len(schema):
            raise InputError(
                "the files differ in their columns, and one has two columns with the same name: rename one"
            )
        for field in schema:
            kinds.setdefault(field.name, set()).add(field.type)
    return pa.schema({name: _common_type(name, kinds[name]) for name in kinds})


def _common_type(name: str, kinds: set[pa.DataType]) -> pa.DataType:
    kinds = {kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds} - {pa.null()}
    if len(kinds) <= 1:
        return kinds.pop() if kinds else pa.null()
    if all(map(is_list, kinds)):
        return pa.large_list(_common_type(name, {kind.value_type for kind in kinds}))
    if any(map(pa.types.is_nested, kinds)):
        raise InputError(f"column {name!r} has different types in different parts: {sorted(map(str, kinds))}")
    if all(map(pa.types.is_signed_integer, kinds)):
        return pa.int64()
    return pa.large_binary() if kinds & {pa.binary(), pa.large_binary()} else pa.large_string()


def _cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_floating(values.type) and is_text(kind):
        # Arrow spells 1e15 with an exponent, and NaN as a word. As ids, both would be text.
        values = values.cast(pa.float64())
        whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**53))
        integers = pc.if_else(whole, values, None).cast(pa.int64()).cast(pa.large_string())
        values = pc.coalesce(integers, pc.if_else(pc.is_nan(values), None, values).cast(pa.large_string()))
    elif kind == pa.large_binary() and not is_text(values.type):
        values = values.cast(pa.large_string())
    return values.cast(kind)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    if table.schema == schema:
        return table
    present = set(table.column_names)
    columns = [
        _cast(one_array(table[field.name]), field.type)
        if field.name in present
        else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.table(columns, schema=schema)


def concatenate(tables: Sequence[pa.Table]) -> pa.Table:
    schema = common_schema(table.schema for table in tables)
    return pa.concat_tables(conform(table, schema) for table in tables)
