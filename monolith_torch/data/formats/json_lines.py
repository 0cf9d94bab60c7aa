"""JSON Lines. DuckDB finds the records; their values then take the path that a request's take."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from monolith_torch.data.blocks import naming
from monolith_torch.data.formats import duck
from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.parsed import ColumnSelection, Dialect, ParsedChunk
from monolith_torch.errors import InputError, first_line
from monolith_torch.features.columns.raw import match_columns, no_such_column, show
from monolith_torch.features.columns.tabulation import to_column

# Every name becomes a column of every row, so records that each bring their own would cost rows squared.
MAX_NAMES = 1_000
_RECORDS_A_CHUNK = 16_384


def json_chunks(file: File, wanted: ColumnSelection, dialect: Dialect) -> Iterator[ParsedChunk]:
    names: dict[str, None] = {}
    rows = 0
    for records in _records(file, dialect):
        row_numbers = range(rows, rows + len(records))
        rows += len(records)
        with naming(file.name, row_numbers):
            names |= dict.fromkeys(itertools.chain.from_iterable(records))
            if len(names) > MAX_NAMES:
                raise InputError(f"its records use more than {MAX_NAMES} different names")
            columns = {name: [record.get(name) for record in records] for name in names}
            table = to_table(columns, wanted)
            found = match_columns(names, wanted.columns)
        written = pa.table([_as_written(table[name], columns[name]) for name in names], list(names))
        # A record may leave out a value, and so may all the records of a chunk.
        for name in wanted.columns:
            if name not in found:
                table = table.append_column(name, pa.nulls(len(records)))
        yield ParsedChunk(file.name, row_numbers, written, table)
    if rows and (absent := wanted.absent(list(names))):
        raise InputError(f"{file.name}: {no_such_column(absent, names)}")


def to_table(columns: Mapping[str, Any], wanted: ColumnSelection) -> pa.Table:
    """All the columns of Python values. Any of them may hold lists."""
    roles = {found: name for name, found in match_columns(columns, wanted.columns).items()}
    arrays = {}
    for name, values in columns.items():
        role = roles.get(name, "")
        of_objects = getattr(values, "dtype", np.dtype(object)) == np.dtype(object)
        has_lists = of_objects and not {list, tuple, np.ndarray}.isdisjoint(map(type, values))
        arrays[name] = to_column(
            values, role in wanted.ids, wanted.delimiters.get(role, "|" if has_lists else None)
        )
    return pa.table(arrays)


def _as_written(column: pa.ChunkedArray, values: list[Any]) -> Any:
    """What no column type can hold is kept as JSON text."""
    if not pa.types.is_struct(column.type):
        return column
    return pa.array([None if value is None else json.dumps(value) for value in values], pa.string())


def _records(file: File, dialect: Dialect) -> Iterator[list[dict[str, Any]]]:
    rows = 0
    with duck.plain_copy(file, dialect) as copy, duck.connect() as connection:
        try:
            sql = f"FROM read_json_objects({copy}, format='auto')"
            for table in duck.query(connection, sql, _RECORDS_A_CHUNK) if copy else ():
                records = json.loads(f"[{','.join(table[0].fill_null('null').to_pylist())}]")
                if set(map(type, records)) != {dict}:
                    row = next(row for row, record in enumerate(records) if not isinstance(record, dict))
                    raise InputError(
                        f"{file.name}, row {rows + row + 1}: {show(records[row])} is not an object"
                    )
                rows += len(records)
                yield records
        except InputError:
            raise
        except duck.errors(ValueError, RecursionError) as error:
            cause = re.sub(r'^.*in file ".*?",? ', "", first_line(error))
            if isinstance(error, json.JSONDecodeError):
                cause = f"{error.msg}, near {error.doc[max(0, error.pos - 40) : error.pos + 1]!r}"
            raise InputError(f"{file.name} is not valid JSON Lines: {cause}") from None
