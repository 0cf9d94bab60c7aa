"""The lines that do not fit a table's layout, and the option that would read them."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from monolith_torch.data.formats import duck
from monolith_torch.data.formats.dialect import Dialect
from monolith_torch.data.formats.file import MOST_LINE_BYTES
from monolith_torch.data.formats.skipping import SKIP_ADVICE, are_skippable
from monolith_torch.data.formats.text.layout import Layout
from monolith_torch.data.formats.text.plain_copy import PlainCopy

NO_QUOTES_ADVICE = "if the file's quotes are plain text, set data.quote=null"
_FAULTS_COUNTED = 10_000


@dataclass(frozen=True)
class Faults:
    """The lines that do not fit a layout. `first` says what is wrong with the first, and where it is."""

    count: int
    first: str
    are_quotes: bool

    @classmethod
    def of(cls, connection: Any, copy: PlainCopy, layout: Layout, most: int = 0) -> "Faults | None":
        connection.execute("DROP TABLE IF EXISTS reject_errors; DROP TABLE IF EXISTS reject_scans")
        select = layout.select(copy, f", store_rejects=true, rejects_limit={most}")
        connection.sql(f"SELECT count(COLUMNS(*)) {select}").fetchall()
        lines = """SELECT line_byte_position AS byte, bool_or(error_type = 'UNQUOTED VALUE') AS is_quote,
            arg_max(error_message, coalesce(column_idx, 0) * (error_type = 'TOO MANY COLUMNS')::INT
                - coalesce(column_idx, 0) * (error_type = 'MISSING COLUMNS')::INT) AS message,
            any_value(regexp_extract(csv_line, '^\n*')) AS blank FROM reject_errors GROUP BY byte"""
        sql = f"SELECT *, count(*) OVER () FROM ({lines}) ORDER BY is_quote DESC, byte LIMIT 1"
        for byte, is_quote, message, blank, count in connection.sql(sql).fetchall():
            line = copy.line_at(byte - 1) + len(blank or "")
            return cls(count, f"line {line:,}: {_cause(message, is_quote)}", is_quote)
        return None


def _cause(message: str, is_quote: bool) -> str:
    if is_quote:
        return "a quote is not closed, or has text after it"
    if found := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
        return f"expected {found[1]} fields, found {found[2]}"
    if "line size" in message.lower():
        return f"the row is longer than {MOST_LINE_BYTES >> 20} MB, which is the limit"
    return "it is not a row of the table"


def explain(connection: Any, copy: PlainCopy, layout: Layout, dialect: Dialect) -> str:
    """Say why reading failed, as text to follow the file's name. Options are suggested if they would help."""
    try:
        faults = Faults.of(connection, copy, layout, _FAULTS_COUNTED)
    except duck.errors():
        faults = None
    found = f", {faults.first}" if faults else " cannot be read as a table"
    if layout.quote in copy.marks:
        if dataclasses.replace(layout, escape="\\").count(connection, copy):
            return found + dialect.advice("a backslash escapes this file's quotes, so set data.escape='\\'")
        if layout.unquoted().count(connection, copy):
            return found + dialect.advice(NO_QUOTES_ADVICE)
    if not faults or faults.are_quotes:
        return found + dialect.advice("fix it, or read with data.quote=null and data.skip_bad_rows=true")
    if "'" in copy.marks and dataclasses.replace(layout, quote="'", escape="'").count(connection, copy):
        return found + dialect.advice("apostrophes quote this file's fields, so set data.quote=\"'\"")
    if faults.count < _FAULTS_COUNTED and are_skippable(
        faults.count, copy.lines.filled_after(layout.skip_rows)
    ):
        return found + dialect.advice(SKIP_ADVICE)
    keys = (
        "data.names must name every column" if dialect.names else "check data.skip_rows, or give data.names"
    )
    return found + dialect.advice(f"{keys}; if the delimiter is not {layout.delimiter!r}, set data.delimiter")
