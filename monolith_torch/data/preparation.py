"""What features need from the data before they can run: side tables, quantiles, and the types of columns."""

import dataclasses
from typing import TypeGuard

import pyarrow as pa

from monolith_torch.data.blocks import naming
from monolith_torch.data.formats.listing import list_files
from monolith_torch.data.formats.parsed import ColumnSelection, Dialect
from monolith_torch.data.formats.reading import read_chunks
from monolith_torch.data.formats.schemas import concatenate
from monolith_torch.errors import InputError
from monolith_torch.features import Bag, Features, Id, Lookup, QuantileBuckets
from monolith_torch.features.columns.raw import match_columns
from monolith_torch.features.columns.values import is_list
from monolith_torch.features.specs import Spec, delimiters, id_columns


def is_unfitted(spec: Spec) -> TypeGuard[QuantileBuckets]:
    return isinstance(spec, QuantileBuckets) and spec.boundaries is None


def checkable(features: Features) -> Features:
    """Features that find the same bad values, and run before any quantile is fitted."""
    return features.replacing(
        lambda spec: dataclasses.replace(spec, boundaries=()) if is_unfitted(spec) else spec
    )


def with_bags(features: Features, schema: pa.Schema) -> Features:
    """Make a bag of each id whose column holds lists."""
    found = match_columns(schema.names, features.columns)
    lists = {name for name, column in found.items() if is_list(schema.field(column).type)}
    return features.replacing(lambda spec: _as_bag(spec) if _is_id(spec) and spec.column in lists else spec)


def with_side_tables(features: Features) -> Features:
    return features.replacing(
        lambda spec: _filled(spec) if isinstance(spec, Lookup) and not spec.contents else spec
    )


def _is_id(spec: Spec) -> bool:
    """Not one with code of its own, which a bag would lose."""
    return isinstance(spec, Id) and type(spec).encode is Id.encode


def _as_bag(spec: Id) -> Bag:
    return Bag(spec.name, spec.column, table=spec.table)


def _filled(spec: Lookup) -> Lookup:
    if spec.path is None:
        raise InputError(f"feature {spec.name!r} needs the `path` of its side table")
    read = spec.side_columns
    wanted = ColumnSelection([each.column for each in read], id_columns(read), delimiters(read))
    dialect = Dialect(is_fixed=True)
    chunks = [chunk for file in list_files(spec.path) for chunk in read_chunks(file, wanted, dialect)]
    if not chunks:
        raise InputError(f"{spec.path} has no rows")
    table = concatenate([chunk.select(wanted.columns) for chunk in chunks])
    if _is_id(spec.value) and is_list(table[spec.value.column].type):
        spec = dataclasses.replace(spec, value=_as_bag(spec.value))
    with naming(spec.path or "", range(len(table))):
        return spec.filled(table)
