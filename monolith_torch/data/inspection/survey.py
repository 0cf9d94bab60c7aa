"""One pass over a user's files, read just as `mt.data.files` would read them."""

import dataclasses
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from monolith_torch.data.formats import duck
from monolith_torch.data.formats.cleaning import plain_numbers
from monolith_torch.data.formats.dialect import Dialect
from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.listing import list_files
from monolith_torch.data.formats.parsed import ColumnSelection
from monolith_torch.data.formats.reading import FileReader, with_progress
from monolith_torch.data.formats.text.layout import columns_without_header
from monolith_torch.data.formats.text.plain_copy import copied, plain_pieces
from monolith_torch.data.inspection.columns import ColumnSummary
from monolith_torch.errors import InputError
from monolith_torch.features.columns.nested import roots_of
from monolith_torch.features.columns.tabulation import select
from monolith_torch.features.columns.values import parse_numbers
from monolith_torch.features.ragged import one_array
from monolith_torch.io import Location

MOST_COLUMNS = 1_000
_DEEPEST, _OBJECTS_SEEN = 4, 1_000


@dataclass(frozen=True)
class Survey:
    """`dialect` has made-up `names` if the files seem to have no header."""

    files: list[File]
    rows: int
    columns: list[ColumnSummary]
    dialect: Dialect


def survey(path: Location, **options: Any) -> Survey:
    files, dialect = list_files(path), Dialect(**options)
    if files[0].format == "text" and not dialect.names:
        pieces = plain_pieces(files[0], dialect)
        with copied([next(pieces, b"")]) as start, duck.connect() as connection:
            count = columns_without_header(connection, start, dialect)
        dialect = dataclasses.replace(dialect, names=[f"c{n + 1}" for n in range(count)] or None)
    reader, columns, rows = FileReader(ColumnSelection(()), dialect), dict[str, ColumnSummary](), 0
    for chunk in reader.chunks(with_progress(files)):
        with chunk.naming():
            found = dict(_fields(chunk.table, list(columns)))
        for name in found:
            if name not in columns and len(columns) < MOST_COLUMNS:
                columns[name] = ColumnSummary(name, rows)
        for name, column in columns.items():
            column.add(
                _as_read(name, found[name], dialect)
                if name in found
                else pa.chunked_array([pa.nulls(len(chunk.table))])
            )
        rows += len(chunk.table)
    reader.skipped.report()
    if not rows:
        raise InputError(f"{os.fspath(path)} is empty: it has no rows of data")
    return Survey(files, rows, list(columns.values()), dialect)


def _as_read(name: str, values: pa.ChunkedArray, dialect: Dialect) -> pa.ChunkedArray:
    """Apply the dialect's number format, but only if that makes every value a number."""
    if dialect.changes_values and values.type in (pa.string(), pa.large_string()):
        try:
            if not parse_numbers(one_array(numbers := plain_numbers(name, values, dialect)))[1].any():
                return numbers
        except InputError:
            pass
    return values


def _fields(table: pa.Table, known: list[str]) -> Iterator[tuple[str, pa.ChunkedArray]]:
    """The columns, with the fields of objects in their place."""
    names = [name.strip() for name in table.column_names]
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name.strip() and names.count(name.strip()) > 1:
            raise InputError(
                f"two columns are named {name!r}: give others in data.names, with data.skip_rows=1"
            )
        objects = (
            list(map(_object, column.drop_null()[:_OBJECTS_SEEN].to_pylist())) if _may_nest(column) else []
        )
        if any(objects) and all(isinstance(each, dict | None) for each in objects):
            paths = [each for each in known if each.startswith(f"{name}.")]
            paths += [path for each in filter(None, objects) for path in _paths(name, each, _DEEPEST)]
            parents = {root for path in paths for root in roots_of(path)}  # null in some rows
            leaves = [path for path in dict.fromkeys(paths) if path not in parents]
            fields = select(pa.table([column], [name]), leaves[:MOST_COLUMNS])
            yield from zip(fields.column_names, fields.columns, strict=True)
        elif name.strip():
            yield name.strip(), column


def _may_nest(column: pa.ChunkedArray) -> bool:
    if column.type in (pa.string(), pa.large_string()):
        return any(text.startswith("{") for text in column.drop_null()[:1].to_pylist())
    return pa.types.is_struct(column.type)


def _object(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def _paths(name: str, value: Any, depth: int) -> Iterator[str]:
    if not isinstance(value, dict):
        yield name
    elif depth:
        for key, inner in value.items():
            yield from _paths(f"{name}.{key}", inner, depth - 1)
