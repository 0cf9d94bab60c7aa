"""Parquet, read in place one row group at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from monolith_torch.data.blocks import BLOCK_ROWS, Block, digest, naming
from monolith_torch.data.listing import File
from monolith_torch.data.pages import Page, Wanted
from monolith_torch.errors import InputError
from monolith_torch.features.cells import match_columns, no_such_column


@dataclass(frozen=True, eq=False)
class RowGroup(Block):
    file: File
    index: int
    # Kept, because parsing the footer again for each row group would cost their number squared.
    metadata: pq.FileMetaData

    def read(self, columns: Sequence[str]) -> pa.Table:
        with self.file.open() as stream:
            parquet = pq.ParquetFile(stream, metadata=self.metadata, pre_buffer=False)
            found = match_columns(parquet.schema_arrow.names, columns)
            table = parquet.read_row_group(self.index, list(found.values()), use_threads=False)
        return table.select(list(found.values())).rename_columns(list(found))


def read_schema(file: File) -> pa.Schema:
    with file.open() as stream:
        return pq.ParquetFile(stream).schema_arrow


def row_groups(file: File, wanted: Wanted) -> tuple[list[RowGroup], pa.Schema, str]:
    """The blocks of a file, its schema, and a digest of its footer."""
    with file.open() as stream:
        parquet = _checked(file, pq.ParquetFile(stream), wanted)
        footer = pa.BufferOutputStream()
        parquet.metadata.write_metadata_file(footer)
    groups, rows = [], 0
    for index in range(parquet.num_row_groups):
        count = parquet.metadata.row_group(index).num_rows
        groups.append(RowGroup(file.name, range(rows, rows + count), file, index, parquet.metadata))
        rows += count
    return groups, parquet.schema_arrow, digest(footer.getvalue().to_pybytes())


def parquet_pages(file: File, wanted: Wanted) -> Iterator[Page]:
    rows = 0
    with file.open() as stream:
        parquet = _checked(file, pq.ParquetFile(stream, pre_buffer=False), wanted)
        for batch in parquet.iter_batches(BLOCK_ROWS, use_threads=False):
            table = pa.table(batch).replace_schema_metadata()
            yield Page(file.name, range(rows, rows + len(table)), table, table)
            rows += len(table)


def _checked(file: File, parquet: pq.ParquetFile, wanted: Wanted) -> pq.ParquetFile:
    names = parquet.schema_arrow.names
    with naming(file.name, range(0)):
        if absent := wanted.absent(names):
            raise InputError(no_such_column(absent, names))
    return parquet
