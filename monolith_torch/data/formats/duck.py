"""DuckDB, which does the parsing of users' CSV and JSON."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from monolith_torch.cores import available_cores
from monolith_torch.data.blocks import BLOCK_ROWS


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
