"""CSV and TSV as people save them. Every value stays text."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.data.blocks import RowNumbers, naming
from monolith_torch.data.formats import duck
from monolith_torch.data.formats.dialect import AUTO, Dialect
from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.formulas import unescaped
from monolith_torch.data.formats.parsed import ColumnSelection, ParsedChunk
from monolith_torch.data.formats.skipping import SkippedRows
from monolith_torch.data.formats.text.faults import NO_QUOTES_ADVICE, Faults, explain
from monolith_torch.data.formats.text.layout import Layout, find_layout, quote_of
from monolith_torch.data.formats.text.plain_copy import Lines, PlainCopy, copied, plain_pieces
from monolith_torch.errors import InputError
from monolith_torch.features.columns.values import may_hold, to_mask
from monolith_torch.features.ragged import offsets_of

_Breaks = tuple[pa.ChunkedArray, np.ndarray]


def delimited_chunks(
    connection: Any, file: File, wanted: ColumnSelection, dialect: Dialect, skipped: SkippedRows
) -> Iterator[ParsedChunk]:
    with copied(plain_pieces(file, dialect), quote_of(dialect) + "'") as copy, ExitStack() as stack:
        if not copy.start:
            return
        with naming(file.name, range(0)):
            layout = find_layout(connection, copy, wanted.less(file.partitions), dialect)
        try:
            faults = Faults.of(connection, copy, layout) if dialect.skip_bad_rows else None
            if faults and faults.are_quotes:  # which may have swallowed any number of good rows
                raise InputError(f"{file.name}{explain(connection, copy, layout, dialect)}")
            if faults:
                skipped.add(faults.count, f"{file.name}, {faults.first}")
            source = _with_returns(connection, file, copy, layout, dialect, stack)
            select = layout.select(source, ", ignore_errors=true" if faults else "")
            rows, header = 0, int(not dialect.names)
            place = header * (1 + len(re.findall(r"\n+", ",".join(layout.names))))
            # With one column, DuckDB takes a blank line for a row.
            numbered = copy.lines if len(layout.names) > 1 else Lines()
            for table in duck.query(connection, f"{select} OFFSET {header}"):
                breaks = list(_line_breaks(table, layout))
                places, place = _places(len(table), breaks, place)
                lines = None if faults else numbered.numbers(layout.skip_rows, places)
                if dialect.quote == AUTO and (row := _swallowing_row(breaks, layout)) is not None:
                    where = f"row {rows + row + 1:,}" if lines is None else f"line {lines[row]:,}"
                    raise InputError(
                        f"{file.name}, {where}: a quoted value spans lines that look like rows"
                        + dialect.advice(f"{NO_QUOTES_ADVICE}, and if this is one value, data.quote='\"'")
                    )
                written = table.rename_columns(layout.names)
                whole = ParsedChunk(
                    file.name, range(rows, rows + len(table)), written, _trimmed(written), lines
                )
                yield whole.where(_is_data(whole.table))
                rows += len(table)
        except duck.errors():
            raise InputError(f"{file.name}{explain(connection, copy, layout, dialect)}") from None


def delimited_together(
    connection: Any, files: Sequence[File], texts: Sequence[bytes], wanted: ColumnSelection, dialect: Dialect
) -> list[ParsedChunk] | None:
    """A chunk for each of some small files, from one query. None unless each line is a row of one layout."""
    with copied(texts[:1], quote_of(dialect)) as first:
        try:
            layout = find_layout(connection, first, wanted.less(files[0].partitions), dialect)
        except InputError:
            return None
    above = layout.skip_rows + (not dialect.names)
    parts = [text.split(b"\n", above) for text in texts]
    if layout.quote != quote_of(dialect) or any(len(each) <= above for each in parts):
        return None
    if not dialect.names and not all(each[-2] and each[-2] == parts[0][-2] for each in parts):
        return None
    titles = {tuple(line.count(layout.delimiter.encode()) for line in each[:-1]) for each in parts}
    if len(layout.names) == 1 or (len(titles) > 1 and dialect.skip_rows is None):
        return None
    lines = list(map(Lines, texts))
    starts = offsets_of(np.array([each.filled_after(above) for each in lines])).tolist()
    with copied([b"".join(each[-1] for each in parts)]) as copy:
        try:
            select = dataclasses.replace(layout, skip_rows=0).select(copy)
            written = connection.sql(select).to_arrow_table().combine_chunks().rename_columns(layout.names)
        except duck.errors():
            return None
    if len(written) != starts[-1]:
        return None
    table = _trimmed(written)
    is_data, chunks = _is_data(table), []
    for file, own, start, stop in zip(files, lines, starts, starts[1:], strict=False):
        rows = range(stop - start)
        chunk = ParsedChunk(file.name, rows, written[start:stop], table[start:stop], own.numbers(above, rows))
        chunks.append(chunk.where(is_data[start:stop]))
    return chunks


def _with_returns(
    connection: Any, file: File, copy: PlainCopy, layout: Layout, dialect: Dialect, stack: ExitStack
) -> PlainCopy:
    """Return a copy that keeps carriage returns, if quoted values hold some and DuckDB can read it."""
    if not copy.may_span_lines or not layout.quote:
        return copy
    exact = stack.enter_context(copied(plain_pieces(file, dialect, keep_returns=True), "\r"))
    rows = exact.marks and layout.count(connection, exact)
    return exact if rows and rows == layout.count(connection, copy) else copy


def _line_breaks(table: pa.Table, layout: Layout) -> Iterator[_Breaks]:
    """Yield each column that has multi-line values, with the non-blank lines that each value adds."""
    for column in table.columns if layout.quote else ():
        if may_hold(column, "\r") and pc.any(pc.match_substring_regex(column, r"[\r\n]")).as_py():
            yield column, pc.count_substring_regex(column, r"[\r\n]+( +[\r\n]+)*").fill_null(0).to_numpy()


def _places(rows: int, breaks: Sequence[_Breaks], first: int) -> tuple[RowNumbers, int]:
    """Return the non-blank line on which each row starts, and the one on which the next table starts."""
    if not breaks:
        return range(first, first + rows), first + rows
    places = first + offsets_of(1 + np.sum([counts for _, counts in breaks], axis=0))
    return places[:-1], int(places[-1])


def _swallowing_row(breaks: Sequence[_Breaks], layout: Layout) -> int | None:
    """Find a row in which stray quotes have merged several rows into one value.

    Such a value holds exactly the delimiters of whole rows, which real text seldom does.
    """
    if not breaks or len(layout.names) == 1:
        return None
    is_long, fits = np.zeros((2, len(breaks[0][1])), bool)
    for column, counts in breaks:
        delimiters = pc.count_substring(column, layout.delimiter).fill_null(0).to_numpy()
        is_long |= counts > 0
        fits |= (counts > 0) & (delimiters == counts * (len(layout.names) - 1))
    return int(fits.argmax()) if 2 * fits.sum() > is_long.sum() else None


def _trimmed(written: pa.Table) -> pa.Table:
    columns = [pc.utf8_trim_whitespace(unescaped(c)) if may_hold(c, "'") else c for c in written.columns]
    return pa.table(columns, written.column_names)


def _is_data(table: pa.Table) -> np.ndarray:
    """Mask out a spreadsheet's empty rows of bare delimiters, and the headers that `cat` repeats."""
    is_filled, is_header = np.zeros(len(table), bool), np.full(len(table), table.num_columns > 1)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not is_filled.all():
            is_filled |= to_mask(pc.not_equal(column, ""))
        if is_header.any() and name.strip():
            is_header &= to_mask(pc.equal(column, name.strip()))
    return is_filled & ~(is_header & any(name.strip() for name in table.column_names))
