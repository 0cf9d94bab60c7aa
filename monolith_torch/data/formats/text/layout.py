"""Detecting a text table's header, delimiter and quoting, with DuckDB's sniffer and trial reads."""

import dataclasses
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from monolith_torch.data.formats import duck
from monolith_torch.data.formats.dialect import AUTO, Dialect
from monolith_torch.data.formats.parsed import ColumnSelection
from monolith_torch.data.formats.text.plain_copy import PlainCopy
from monolith_torch.errors import InputError
from monolith_torch.features.columns.raw import no_such_column

_TITLE_LINES = 20


@dataclass(frozen=True)
class Layout:
    delimiter: str
    quote: str
    escape: str
    skip_rows: int
    names: tuple[str, ...]
    is_likely: bool = True

    def select(self, copy: PlainCopy, options: str = "") -> str:
        """The header is read as a row, because DuckDB would rename empty and repeated names."""
        columns = ", ".join(f"c{place}: 'VARCHAR'" for place in range(len(self.names)))
        return (
            f"FROM read_csv({copy.literal}, auto_detect=false, header=false, columns={{{columns}}}, "
            f"delim={duck.literal(self.delimiter)}, skip={self.skip_rows}, "
            f"{_options(copy, self.quote, self.escape)}{options})"
        )

    def count(self, connection: Any, copy: PlainCopy) -> int | None:
        """Count the rows, including any header. Return None if a row does not fit this layout."""
        try:
            # With no column to read, DuckDB checks less.
            return connection.sql(f"SELECT count(*), count(COLUMNS(*)) {self.select(copy)}").fetchall()[0][0]
        except duck.errors():
            return None

    def unquoted(self) -> "Layout":
        return dataclasses.replace(self, quote="", escape="")


def _options(copy: PlainCopy, quote: str, escape: str) -> str:
    # Left to guess these, DuckDB takes apostrophes for quotes and # for comments.
    marks = f"quote={duck.literal(quote)}, escape={duck.literal(escape)}, comment=''"
    return f"{marks}, max_line_size={copy.line_limit}, buffer_size={2 * copy.line_limit}"


def quote_of(dialect: Dialect) -> str:
    return '"' if dialect.quote == AUTO else dialect.quote or ""


def find_layout(connection: Any, copy: PlainCopy, wanted: ColumnSelection, dialect: Dialect) -> Layout:
    """Sniff the layout strictly, then leniently, each with and without quoting.

    Strict sniffing finds title lines above the header, but fails on a row of the wrong width. Lenient
    sniffing then finds a layout under which reading reports that row. A stray quote defeats both, hence
    the tries without quoting.
    """
    quote, found = quote_of(dialect), []
    for is_lenient in (False, True):
        for looked_with in (quote, "") if quote in copy.marks else (quote,):
            try:
                layout = _sniff(connection, copy, dialect, looked_with, is_lenient)
            except duck.errors():
                continue
            if wanted.absent(layout.names) is None and layout.is_likely:
                return _with_quoting(
                    connection, copy, _from_the_top(connection, copy, layout, wanted, dialect), dialect
                )
            found.append(layout)
    fitting = [each for each in found if wanted.absent(each.names) is None]
    if fitting:
        return _with_quoting(connection, copy, fitting[-1], dialect)
    if lower := _header_further_down(connection, copy, wanted, dialect):
        if all(len(each.names) < len(lower.names) for each in found):
            return _with_quoting(connection, copy, lower, dialect)
        advice = dialect.advice(f"set data.skip_rows={lower.skip_rows}")
        lacking = no_such_column(wanted.absent(found[-1].names) or "", found[-1].names)
        raise InputError(f"{lacking}, but line {lower.skip_rows + 1} has it{advice}")
    if not found:
        raise InputError(f"it cannot be read as a table{_advice(dialect)}")
    layout = max(reversed(found), key=lambda each: len(each.names))
    absent = wanted.absent(layout.names) or ""
    if dialect.names:
        raise InputError(f"{no_such_column(absent, layout.names)} in data.names")
    where = f"on line {layout.skip_rows + 1}, split at {layout.delimiter!r}"
    raise InputError(f"{no_such_column(absent, layout.names)} {where}{_advice(dialect)}")


def _from_the_top(
    connection: Any, copy: PlainCopy, layout: Layout, wanted: ColumnSelection, dialect: Dialect
) -> Layout:
    """Check the skipped lines. DuckDB skips all that precedes some wider rows, even a whole table."""
    if dialect.skip_rows is not None or not layout.skip_rows:
        return layout
    top = dataclasses.replace(dialect, delimiter=layout.delimiter, skip_rows=0)
    try:
        above = _sniff(connection, copy, top, layout.quote, is_lenient=True)
    except duck.errors():
        above = dataclasses.replace(layout, names=())
    if wanted.columns:
        is_table = wanted.absent(above.names) is None
    else:
        is_long = layout.skip_rows >= copy.lines.filled_after(layout.skip_rows) > 0
        is_table = len(above.names) > 1 and (is_long or len(above.names) == len(layout.names) - 1 > 2)
    if is_table:
        return above
    if layout.skip_rows > _TITLE_LINES:
        advice = dialect.advice(f"if they are not data, set data.skip_rows={layout.skip_rows}")
        raise InputError(f"there are {layout.skip_rows:,} lines above its header{advice}")
    return layout


def _header_further_down(
    connection: Any, copy: PlainCopy, wanted: ColumnSelection, dialect: Dialect
) -> Layout | None:
    """Search the first lines for the header, which DuckDB misses if a row has the wrong width."""
    if dialect.names or dialect.skip_rows is not None or not wanted.columns:
        return None
    word = re.sub(r"\W|_", "", wanted.columns[0].partition(".")[0]).casefold()
    for number, line in enumerate(copy.first_lines(_TITLE_LINES)):
        if number and word in re.sub(r"\W|_", "", line).casefold():
            with suppress(*duck.errors()):
                below = dataclasses.replace(dialect, skip_rows=number)
                layout = _sniff(connection, copy, below, quote_of(dialect), is_lenient=True)
                if wanted.absent(layout.names) is None:
                    return layout
    return None


def columns_without_header(connection: Any, copy: PlainCopy, dialect: Dialect) -> int:
    """Return the number of columns if the first line's types suggest it is data, or else 0."""
    options = f"ignore_errors=true, {_options(copy, quote_of(dialect), dialect.escape or quote_of(dialect))}"
    options += f", delim={duck.literal(dialect.delimiter)}" if dialect.delimiter else ""
    options += "" if dialect.skip_rows is None else f", skip={dialect.skip_rows:d}"
    sql = f"SELECT len(Columns) * (NOT HasHeader)::INT FROM sniff_csv({copy.literal}, {options})"
    try:
        return connection.sql(sql).fetchall()[0][0] if copy.start else 0
    except duck.errors():
        return 0


def _sniff(connection: Any, copy: PlainCopy, dialect: Dialect, looked_with: str, is_lenient: bool) -> Layout:
    quote = quote_of(dialect)
    escape = quote and (dialect.escape or quote)
    options = f"all_varchar=true, header={not dialect.names}, ignore_errors={is_lenient}, "
    options += _options(copy, looked_with, looked_with and escape)
    if dialect.delimiter:
        options += f", delim={duck.literal(dialect.delimiter)}"
    if dialect.skip_rows is not None or dialect.names:
        options += f", skip={dialect.skip_rows or 0:d}"
    sql = f"SELECT Delimiter, SkipRows, len(Columns) FROM sniff_csv({copy.literal}, {options})"
    [(delimiter, skip_rows, width)] = connection.sql(sql).fetchall()
    layout = Layout(delimiter, quote, escape, skip_rows, tuple(dialect.names or [""] * width))
    if dialect.names:
        return dataclasses.replace(layout, is_likely=width == len(dialect.names))
    header = next(
        iter(connection.sql(f"{layout.select(copy, ', ignore_errors=true')} LIMIT 1").fetchall()), ()
    )
    # One column may be all that DuckDB can make of ragged rows.
    return dataclasses.replace(layout, names=tuple(name or "" for name in header), is_likely=width > 1)


def _with_quoting(connection: Any, copy: PlainCopy, layout: Layout, dialect: Dialect) -> Layout:
    """Turn quoting off for a TSV file if each line is a row without quoting, but not with it."""
    if dialect.quote != AUTO or layout.delimiter != "\t" or layout.quote not in copy.marks:
        return layout
    lines = copy.lines.filled_after(layout.skip_rows)
    if layout.count(connection, copy) == lines or layout.unquoted().count(connection, copy) != lines:
        return layout
    return layout.unquoted()


def _advice(dialect: Dialect) -> str:
    if dialect.is_fixed:
        return "; save it with its header on the first line, and with commas or tabs between its columns"
    return (
        "; if it has no header, name its columns in data.names, and if the header is elsewhere or the "
        "delimiter is different, set data.skip_rows or data.delimiter"
    )
