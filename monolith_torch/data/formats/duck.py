"""DuckDB, which does the parsing of users' CSV and JSON."""

import codecs
import glob
import io
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from monolith_torch.cores import available_cores
from monolith_torch.data.blocks import BLOCK_ROWS
from monolith_torch.data.formats.file import MOST_LINE_BYTES, File
from monolith_torch.data.formats.parsed import Dialect
from monolith_torch.errors import InputError


def connect() -> Any:
    import duckdb

    # Left to itself, it takes all the machine's cores whatever the process's affinity.
    connection = duckdb.connect(
        config={"autoinstall_known_extensions": False, "temp_directory": "", "threads": available_cores()}
    )
    connection.execute("SET enable_progress_bar = false")
    return connection


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


@contextmanager
def plain_copy(file: File, dialect: Dialect) -> Iterator[str | None]:
    """An SQL literal naming a local copy of the file, or None if it is empty.

    Whatever the file's place, compression, encoding and line ends, the copy is plain UTF-8.
    """
    encoding = dialect.encoding
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="\n", prefix="monolith-") as copy:
        try:
            codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
            with file.open() as stream, io.TextIOWrapper(stream, codec) as text:
                is_array = None
                while start := text.read(1 << 20):
                    lines = start + (rest := text.readline(MOST_LINE_BYTES))
                    if is_array is None:
                        # One JSON array may be a whole file's records on one line.
                        is_array = file.format == "json" and start.lstrip().startswith("[")
                    if len(rest) == MOST_LINE_BYTES and not is_array:
                        raise file.too_long_a_line()
                    # A line of spaces looks blank, and DuckDB would take it for a short row.
                    copy.write(re.sub(r"\n +(?=\n)", "\n", "\n" + lines)[1:])
        except LookupError:
            raise InputError(f"data.encoding={encoding!r} is not a known text encoding") from None
        except UnicodeError:
            setting = "" if dialect.is_fixed else ", or set data.encoding, e.g. cp1252"
            raise InputError(f"{file.name} is not {encoding} text: save it as UTF-8{setting}") from None
        copy.flush()
        yield literal(glob.escape(copy.name)) if os.path.getsize(copy.name) else None


def query(connection: Any, sql: str, batch_rows: int = BLOCK_ROWS) -> Iterator[pa.Table]:
    """Tables of exactly `batch_rows`, but for the last: positions need the same cuts on any machine."""
    reader = connection.sql(sql).to_arrow_reader(batch_rows)
    held = reader.schema.empty_table()
    for batch in reader:
        held = pa.concat_tables([held, pa.table(batch)])
        while len(held) >= batch_rows:
            yield held[:batch_rows].combine_chunks()
            held = held[batch_rows:]
    if len(held):
        yield held.combine_chunks()


def errors(*others: type[Exception]) -> tuple[type[Exception], ...]:
    """What a query raises. An error after the first batch arrives through Arrow."""
    import duckdb

    return (duckdb.Error, pa.ArrowException, OSError, *others)
