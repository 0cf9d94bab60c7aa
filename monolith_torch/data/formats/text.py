"""CSV and TSV as people save them. DuckDB finds the delimiter and the header; every value stays text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.data.blocks import RowNumbers, naming
from monolith_torch.data.formats import duck
from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.formulas import unescaped
from monolith_torch.data.formats.parsed import ColumnSelection, Dialect, ParsedChunk
from monolith_torch.errors import InputError, first_line
from monolith_torch.features import BadValueError
from monolith_torch.features.columns.raw import match_columns, no_such_column, show
from monolith_torch.features.columns.values import to_mask


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    skip_rows: int
    names: list[str]


def text_chunks(file: File, wanted: ColumnSelection, dialect: Dialect) -> Iterator[ParsedChunk]:
    with duck.plain_copy(file, dialect) as copy, duck.connect() as connection:
        if copy is None:
            return
        try:
            with naming(file.name, range(0)):
                layout = _find_layout(connection, copy, wanted, dialect)
            rows = 0
            skip_header = "" if dialect.names else " OFFSET 1"
            for table in duck.query(connection, _select(copy, layout, dialect) + skip_header):
                written = table.rename_columns(layout.names)
                chunk = _chunk(file.name, range(rows, rows + len(table)), written, wanted, dialect)
                rows += len(table)
                if len(chunk.table):
                    yield chunk
        except duck.errors() as error:
            raise InputError(f"{file.name}{_explain(error, dialect)}") from None


def _quoting(dialect: Dialect) -> str:
    # Left to guess these, DuckDB takes apostrophes for quotes and # for comments.
    return f"quote={duck.literal(dialect.quote)}, escape={duck.literal(dialect.quote)}, comment=''"


def _select(copy: str, layout: _Layout, dialect: Dialect, options: str = "") -> str:
    """The header is read as a row, because DuckDB would rename empty and repeated names."""
    columns = ", ".join(f"c{place}: 'VARCHAR'" for place in range(len(layout.names)))
    return (
        f"FROM read_csv({copy}, auto_detect=false, header=false, columns={{{columns}}}, new_line='\\n', "
        f"delim={duck.literal(layout.delimiter)}, skip={layout.skip_rows}, {_quoting(dialect)}{options})"
    )


def _sniff(connection: Any, copy: str, dialect: Dialect, lenient: bool) -> _Layout:
    options = f"all_varchar=true, header={not dialect.names}, ignore_errors={lenient}, {_quoting(dialect)}"
    if dialect.delimiter:
        options += f", delim={duck.literal(dialect.delimiter)}"
    if dialect.skip_rows is not None or dialect.names:
        options += f", skip={dialect.skip_rows or 0:d}"
    sniffed = connection.sql(f"SELECT Delimiter, SkipRows, len(Columns) FROM sniff_csv({copy}, {options})")
    [(delimiter, skip_rows, width)] = sniffed.fetchall()
    if dialect.names:
        return _Layout(delimiter, skip_rows, list(dialect.names))
    select = _select(copy, _Layout(delimiter, skip_rows, [""] * width), dialect, ", ignore_errors=true")
    header = next(iter(connection.sql(f"{select} LIMIT 1").fetchall()), ())
    return _Layout(delimiter, skip_rows, [name or "" for name in header])


def _find_layout(connection: Any, copy: str, wanted: ColumnSelection, dialect: Dialect) -> _Layout:
    """A strict look finds a title above the header. A ragged row defeats it, and a lenient look then finds
    the layout under which reading names that row."""
    try:
        layout = _sniff(connection, copy, dialect, lenient=False)
        if wanted.absent(layout.names) is None:
            return layout
    except duck.errors():
        pass
    layout = _sniff(connection, copy, dialect, lenient=True)
    if (absent := wanted.absent(layout.names)) is None:
        return layout
    where = f"on line {layout.skip_rows + 1}, split at {layout.delimiter!r}"
    raise InputError(f"{no_such_column(absent, layout.names)} {where}; {_advice(dialect)}")


def _advice(dialect: Dialect) -> str:
    if dialect.is_fixed:
        return "save it with its header on the first line, and with commas or tabs between its columns"
    return "if the header or the delimiter is another, set data.skip_rows or data.delimiter"


def _explain(error: Exception, dialect: Dialect) -> str:
    found = re.search(r"CSV Error on Line: (\d+)(.*?)\n+Possible", str(error), re.DOTALL)
    if not found:
        cause = first_line(error).split(": ", 1)[-1][:40]
        return f" cannot be read as a table ({cause}...); {_advice(dialect)}"
    cause = found[2].strip().splitlines()[-1]
    cause = re.sub(r"Expected Number of Columns: (\d+) Found: (\d+)", r"expected \1 fields, found \2", cause)
    return f", line {found[1]}: {cause}"


def _chunk(
    origin: str, rows: range, written: pa.Table, wanted: ColumnSelection, dialect: Dialect
) -> ParsedChunk:
    columns = [
        pc.utf8_trim_whitespace(unescaped(column)) if _may_hold(column, "'") else column
        for column in written.columns
    ]
    filled = np.zeros(len(written), bool)
    for column in columns:
        filled |= to_mask(pc.not_equal(column, ""))
        if filled.all():
            break
    names = written.column_names
    with naming(origin, rows):
        for name, found in match_columns(names, wanted.no_fractions).items():
            _refuse_floats(name, columns[names.index(found)])
        for name, found in match_columns(names, wanted.numeric if dialect.decimal == "," else ()).items():
            columns[names.index(found)] = _with_decimal_points(name, columns[names.index(found)])
    table = pa.table(columns, names)
    row_numbers: RowNumbers = rows
    if not filled.all():
        # Spreadsheets save an empty row as bare delimiters.
        row_numbers, written, table = np.array(rows)[filled], written.filter(filled), table.filter(filled)
    return ParsedChunk(origin, row_numbers, written, table)


def _may_hold(texts: pa.ChunkedArray, sign: str) -> bool:
    """False only for ASCII that all comes after `sign`, as digits and letters do and no white space does."""
    return any(
        np.frombuffer(chunk.buffers()[2] or b"", np.int8).min(initial=127) <= ord(sign)
        for chunk in texts.chunks
    )


def _refuse_floats(name: str, ids: pa.ChunkedArray) -> None:
    """Text such as "1.5" is an id like any other, but a whole column of numbers with some is floats."""
    if not (_may_hold(ids, ".") and pc.any(pc.match_substring(ids, ".")).as_py()):
        return
    row = pc.index(pc.match_substring_regex(ids, r"\.\d*[1-9eE]"), True).as_py()
    if row >= 0 and pc.all(pc.match_substring_regex(ids, r"^(-?\d+(\.\d+)?([eE][+-]\d+)?)?$")).as_py():
        fix = (
            f"store ids as integers or text or, if these are names, declare {{name: {name}, decimals: true}}"
        )
        raise BadValueError(name, row, f"{show(ids[row].as_py())} is a float, not an id: {fix}")


def _with_decimal_points(name: str, numbers: pa.ChunkedArray) -> pa.ChunkedArray:
    row = pc.index(pc.match_substring_regex(numbers, r"^[+-]?[\d,]*\.[\d.,]*$"), True).as_py()
    if row >= 0:
        raise BadValueError(name, row, f"{show(numbers[row].as_py())} has a point, but data.decimal is ','")
    return pc.replace_substring(numbers, ",", ".")
