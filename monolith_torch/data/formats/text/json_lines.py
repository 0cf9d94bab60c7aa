"""JSON Lines. DuckDB splits the records, whose values are then converted like those of a request."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from monolith_torch.data.blocks import RowNumbers, naming, with_columns
from monolith_torch.data.formats import duck
from monolith_torch.data.formats.dialect import Dialect
from monolith_torch.data.formats.file import MOST_LINE_BYTES, File
from monolith_torch.data.formats.parsed import ColumnSelection, ParsedChunk
from monolith_torch.data.formats.skipping import SKIP_ADVICE, SkippedRows, are_skippable
from monolith_torch.data.formats.text.plain_copy import Lines, PlainCopy, copied, plain_pieces
from monolith_torch.errors import InputError
from monolith_torch.features.columns.raw import match_columns, no_such_column, show
from monolith_torch.features.columns.tabulation import nested_columns, to_column
from monolith_torch.features.ragged import offsets_of

# Every name becomes a column of every row, so records that each bring their own would cost rows squared.
MAX_NAMES = 1_000
_RECORDS_A_CHUNK = 16_384
# DuckDB allows a comma after the last item, and leaves it out when it writes a record anew.
_RECORD = r"CASE WHEN regexp_matches(json, ',\s*[}\]]') THEN json(json) ELSE json END"
# An array, or an object that goes on in a line that is no record itself.
_SPANS_LINES = re.compile(
    rb'\[\s*([{\[\]"\d]|$)(?![\d:. -]*\] )'
    rb"|\{[^\n]*,[ \t]*\n(?!\s*\{[^\n]*\}[ \t]*\n)"
    rb"|\{[^\n]*[{\[][ \t]*\n"
)

Record = dict[str, Any]


class _Unreadable:
    def __init__(self, reason: str) -> None:
        self.reason = reason


def json_chunks(
    connection: Any, file: File, wanted: ColumnSelection, dialect: Dialect, skipped: SkippedRows
) -> Iterator[ParsedChunk]:
    with copied(plain_pieces(file, dialect)) as copy:

        def parts(skipped: SkippedRows) -> Iterator[_Part]:
            return _parts(connection.cursor(), file, copy, dialect, skipped)

        names: dict[str, None] = {}
        for number, (records, rows, lines) in enumerate(parts(skipped) if copy.start else ()):
            chunk = _chunk(file, records, rows, lines, wanted, names, dialect)
            if number == 0:
                # Report an absent column before any bad value, unless a later record has it.
                later = itertools.islice(parts(SkippedRows()), 1, None)
                _require(chunk, wanted, (records for records, _, _ in later), names)
            yield chunk


def json_together(
    connection: Any, files: Sequence[File], texts: Sequence[bytes], wanted: ColumnSelection, dialect: Dialect
) -> list[ParsedChunk] | None:
    """A chunk for each of some small files, from one query. None unless each line is a good record."""
    with copied([b"".join(texts)]) as copy:
        values = [each for part in _values(connection, copy, by_line=True) for each in part]
    lines = list(map(Lines, texts))
    starts = offsets_of(np.array([each.filled_after(0) for each in lines])).tolist()
    if len(values) != starts[-1] or set(map(type, values)) != {dict}:
        return None
    chunks = []
    for file, own, start, stop in zip(files, lines, starts, starts[1:], strict=False):
        rows, names = range(stop - start), dict[str, None]()
        chunk = _chunk(file, values[start:stop], rows, own.numbers(0, rows), wanted, names, dialect)
        _require(chunk, wanted, (), names)
        chunks.append(chunk)
    return chunks


_Part = tuple[list[Record], RowNumbers, RowNumbers | None]


def _parts(
    connection: Any, file: File, copy: PlainCopy, dialect: Dialect, skipped: SkippedRows
) -> Iterator[_Part]:
    """Records, their rows and their lines."""
    by_line, count = not _SPANS_LINES.match(copy.start), 0
    try:
        for values in _values(connection, copy, by_line):
            rows: RowNumbers = range(count, count := count + len(values))
            lines = copy.lines.numbers(0, rows) if by_line else None
            if set(map(type, values)) != {dict}:
                is_good = np.array([isinstance(value, dict) for value in values])
                bad, faults = values[row := int(is_good.argmin())], int((~is_good).sum())
                where = f"row {rows[row] + 1:,}" if lines is None else f"line {lines[row]:,}"
                why = bad.reason if isinstance(bad, _Unreadable) else f"{show(bad)} is not an object"
                reason = f"{file.name} is not valid JSON Lines, at {where}: {why}"
                if not dialect.skip_bad_rows:
                    raise InputError(
                        reason + (dialect.advice(SKIP_ADVICE) if are_skippable(faults, len(values)) else "")
                    )
                skipped.add(faults, reason)
                values, rows = list(itertools.compress(values, is_good)), np.asarray(rows)[is_good]
                lines = None if lines is None else np.asarray(lines)[is_good]
            if values:
                yield values, rows, lines
    except duck.errors() as error:
        raise InputError(f"{file.name} is not valid JSON Lines: {_cause(str(error))}") from None


def _cause(message: str) -> str:
    if "maximum_object_size" in message:
        return (
            f"a record is longer than {MOST_LINE_BYTES >> 20} MB, which is the limit. Write one on each line"
        )
    if found := re.search(r"in record/value (\d+): ([^.]*)", message):
        return f"{found[2]}, near record {found[1]}. With one on each line, a bad one can be skipped"
    return "it is neither one array of records, nor one record on each line"


def _values(connection: Any, copy: PlainCopy, by_line: bool) -> Iterator[list[Any]]:
    shape = "format='newline_delimited', ignore_errors=true" if by_line else "format='auto'"
    options = f"{shape}, maximum_object_size={copy.line_limit}"
    sql = f"SELECT {_RECORD} FROM read_json_objects({copy.literal}, {options})"
    for table in duck.query(connection, sql, _RECORDS_A_CHUNK):
        texts = table[0].to_pylist()
        try:
            yield json.loads(f"[{','.join(texts)}]")
        except (TypeError, ValueError, RecursionError):
            yield list(map(_value, texts))


def _value(text: str | None) -> Any:
    try:
        return _Unreadable("it is not one whole JSON object") if text is None else json.loads(text)
    except json.JSONDecodeError as error:
        return _Unreadable(f"{error.msg}, near {error.doc[max(0, error.pos - 40) : error.pos + 1]!r}")
    except (ValueError, RecursionError):
        return _Unreadable("it is nested too deeply, or has too long a number")


def _chunk(
    file: File,
    records: list[Record],
    rows: RowNumbers,
    lines: RowNumbers | None,
    wanted: ColumnSelection,
    names: dict[str, None],
    dialect: Dialect,
) -> ParsedChunk:
    """Convert records to a chunk. `names` accumulates the field names of the whole file."""
    with naming(file.name, rows):
        names |= dict.fromkeys(itertools.chain.from_iterable(records))
        if len(names) > MAX_NAMES:
            raise InputError(f"its records use more than {MAX_NAMES} different names")
        columns = {name: [record.get(name) for record in records] for name in names}
        table = to_table(columns, wanted, dialect.decimal)
        found = match_columns(table.column_names, wanted.columns)
        _refuse_two_spellings(records, names, wanted)
    written = pa.table([_as_written(table[name], columns[name]) for name in names], list(names))
    for place, name in enumerate(names):
        if pa.types.is_struct(table[name].type) and name not in found.values():
            table = table.set_column(place, name, written[name])  # so that other features can read its fields
    # A record may leave out a value, and so may all the records of a chunk.
    absent = [name for name in wanted.less(file.partitions).columns if name not in found]
    return ParsedChunk(file.name, rows, written, with_columns(table, absent), lines, lacking=tuple(absent))


def _refuse_two_spellings(records: list[Record], names: Collection[str], wanted: ColumnSelection) -> None:
    """Raise if some records have `userId` and others `user_id`, since one group would lose its id."""
    for other in (name for name in names if name not in wanted.columns):
        for name in match_columns([other], wanted.columns):
            if name in names and any(other in record and name not in record for record in records):
                raise InputError(
                    f"some records have {name!r}, and others {other!r} in its place: use one name"
                )


def _require(
    first: ParsedChunk, wanted: ColumnSelection, later: Iterable[list[Record]], names: Iterable[str]
) -> None:
    """Raise if the file lacks a label's column. A feature's may be absent, since Spark omits null fields."""
    absent, names = list(first.lacking), dict.fromkeys(names)
    if set(absent) <= set(wanted.optional):
        return
    for records in later:
        own = dict.fromkeys(itertools.islice(dict.fromkeys(itertools.chain(*records)), MAX_NAMES))
        nested = nested_columns({name: [r.get(name) for r in records] for name in own}, absent)
        names |= own if len(names) < MAX_NAMES else {}
        absent = [name for name in absent if name not in match_columns([*own, *nested], absent)]
        if set(absent) <= set(wanted.optional):
            return
    others = "".join(f"no column {name!r}, " for name in absent[:-1][:2])
    advice = "; if that is a list of the records, save it alone" if len(names) == 1 else ""
    raise InputError(f"{first.origin}: {others}{no_such_column(absent[-1], names)}{advice}")


def to_table(columns: Mapping[str, Any], wanted: ColumnSelection, decimal: str = ".") -> pa.Table:
    """All the columns of Python values, and the wanted fields within them. Any of them may hold lists."""
    names = list(dict.fromkeys([*wanted.columns, *wanted.delimiters]))  # a history's lists may be absent
    columns = {**columns, **nested_columns(columns, names)}
    roles = {found: name for name, found in match_columns(columns, names).items()}
    arrays = {}
    for name, values in columns.items():
        role = roles.get(name, "")
        of_objects = getattr(values, "dtype", np.dtype(object)) == np.dtype(object)
        kinds = set(map(type, values)) if of_objects else set()
        if decimal != "." and {str, float} <= kinds and role in wanted.numeric:
            # Among text a number becomes text, which is then read as the dialect says.
            values = [str(each).replace(".", decimal) if type(each) is float else each for each in values]
        has_lists = not {list, tuple, np.ndarray}.isdisjoint(kinds)
        arrays[name] = to_column(
            values, role in wanted.ids, wanted.delimiters.get(role, "|" if has_lists else None)
        )
    return pa.table(arrays)


def _as_written(column: pa.ChunkedArray, values: list[Any]) -> Any:
    """What no column type can hold is kept as JSON text."""
    if not pa.types.is_struct(column.type) and dict not in set(map(type, values)):
        return column
    return pa.array([None if value is None else json.dumps(value) for value in values], pa.string())
