"""Writing tables as CSV, TSV, JSON Lines or Parquet."""

import io
import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import fsspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from monolith_torch.data.formats import duck
from monolith_torch.data.formats.file import FORMATS, split_suffix
from monolith_torch.data.formats.formulas import escaped
from monolith_torch.errors import InputError
from monolith_torch.features.columns.values import plain
from monolith_torch.features.ragged import one_array
from monolith_torch.io import Location, StoragePath

logger = logging.getLogger(__name__)


def write_tables(url: Location, tables: Iterable[pa.Table]) -> int:
    """Write tables of one schema in the format that the suffix names. Returns the number of rows."""
    suffix, compression = split_suffix(os.fspath(url))
    if suffix not in FORMATS or compression == "zip":
        raise InputError(f"{os.fspath(url)}: the name must end in .csv, .tsv, .jsonl or .parquet, or add .gz")
    rows = 0

    def counted() -> Iterator[pa.Table]:
        nonlocal rows
        for table in tables:
            rows += len(table)
            yield table

    with whole_file(url, compression) as file:
        if FORMATS[suffix] == "parquet":
            _write_parquet(file, counted())
        elif FORMATS[suffix] == "json":
            _write_json_lines(file, counted())
        else:
            try:
                write_text(file, counted(), "," if suffix == ".csv" else "\t", str(StoragePath(url)))
            except pa.ArrowInvalid as error:
                raise InputError(
                    f"{StoragePath(url)} cannot hold a value ({error}): write Parquet"
                ) from error
    return rows


@contextmanager
def whole_file(url: Location, compression: str | None = None) -> Iterator[IO[bytes]]:
    """Open a file for atomic writing: it replaces any existing file only once it is complete."""
    path = StoragePath(url)
    if path.is_folder():
        raise InputError(f"{path} is a folder")
    with path.create() as file:
        if compression is None:
            yield file
        else:
            with fsspec.compression.compr[compression](file, mode="wb") as packed:
                yield packed


def _write_parquet(file: IO[bytes], tables: Iterator[pa.Table]) -> None:
    first = next(tables, pa.table({}))
    with pq.ParquetWriter(file, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _write_json_lines(file: IO[bytes], tables: Iterator[pa.Table]) -> None:
    with duck.connect() as connection:
        for table in tables:
            fields = ", ".join(
                f"{duck.literal(name)}, c{place}" for place, name in enumerate(table.column_names)
            )
            lines = _select(connection, table, f"json_object({fields})")
            file.write("".join(line + "\n" for line in lines.to_pylist()).encode())


def _select(connection: Any, table: pa.Table, expression: str) -> pa.ChunkedArray:
    columns = {f"c{place}": _finite(column) for place, column in enumerate(table.columns)}
    return connection.from_arrow(pa.table(columns)).select(f"{expression}::VARCHAR").to_arrow_table()[0]


def _finite(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """JSON has no NaN. Passing through text keeps a float32 0.1 from growing to 0.10000000149."""
    if not pa.types.is_floating(column.type):
        return column
    column = column.cast(pa.string()).cast(pa.float64())
    return pc.if_else(pc.is_finite(column), column, None)


def write_text(file: IO[bytes], tables: Iterable[pa.Table], delimiter: str, name: str) -> None:
    """Write CSV or TSV with a header. Formulas are escaped, with a warning that names the file `name`."""
    changed = 0
    for number, table in enumerate(tables):
        header = [[pa.array([text]) for text in table.column_names]] if number == 0 else []
        for columns in (*header, map(_flat, table.columns)):
            cells = [escaped(column) for column in columns]
            changed += sum(count for _, count in cells)
            flat = pa.table([column for column, _ in cells], table.column_names)
            try:
                file.write(_text(flat, delimiter, "none"))
            except pa.ArrowInvalid:
                # Arrow quotes all text or none, and refuses none where a value needs it.
                file.write(_text(flat, delimiter, "needed"))
    if changed:
        logger.warning(
            "%s: %s changed. An apostrophe was added before text that a spreadsheet would run as a formula.",
            name,
            "1 cell was" if changed == 1 else f"{changed:,} cells were",
        )


def _flat(column: pa.ChunkedArray) -> pa.Array:
    if not pa.types.is_nested(column.type):
        return plain(one_array(column))
    with duck.connect() as connection:
        return one_array(_select(connection, pa.table([column], ["c0"]), "to_json(c0)"))


def _text(table: pa.Table, delimiter: str, quoting: str) -> bytes:
    sink = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter, quoting_style=quoting)
    pyarrow.csv.write_csv(table, sink, options)
    return sink.getvalue().to_pybytes()


def as_csv(frame: Any, name: str) -> bytes:
    """Return a small DataFrame as CSV. `name` is the file that a warning names."""
    text = io.BytesIO()
    write_text(text, [pa.Table.from_pandas(frame, preserve_index=False)], ",", name)
    return text.getvalue()
