"""Parquet, read in place one row group at a time."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from monolith_torch.data.blocks import BLOCK_ROWS, Block, digest, naming
from monolith_torch.data.formats.file import PARQUET_MAGIC, File
from monolith_torch.data.formats.parsed import ColumnSelection, ParsedChunk
from monolith_torch.errors import InputError
from monolith_torch.features.columns.nested import find_nested
from monolith_torch.features.columns.raw import match_columns, no_such_column
from monolith_torch.features.columns.tabulation import select
from monolith_torch.io import Reader

_TAIL_BYTES = 8  # the length of the footer, and the magic


@dataclass(frozen=True, eq=False)
class RowGroup(Block):
    file: File
    index: int
    # Kept, because parsing the footer again for each row group would cost their number squared.
    metadata: pq.FileMetaData
    stamp: str  # the same for as long as the file is left alone

    def read(self, columns: Sequence[str]) -> pa.Table:
        with _opened(self.file) as stream:
            parquet = pq.ParquetFile(stream, metadata=self.metadata, pre_buffer=False)
            names = list(dict.fromkeys(_holders(parquet.schema_arrow.names, columns).values()))
            _prefetch(stream, self.metadata.row_group(self.index), names)
            table = parquet.read_row_group(self.index, names, use_threads=False)
        return select(self.file.with_partitions(table, columns), columns)

    def may_hold_lists(self, columns: Sequence[str]) -> list[str]:
        """Those of `columns` that are nested, or text that begins with a bracket, by the footer alone."""
        group, is_bracketed = self.metadata.row_group(self.index), {}
        for chunk in map(group.column, range(group.num_columns)):
            statistics = chunk.statistics if chunk.physical_type == "BYTE_ARRAY" else None
            ends = (statistics.min_raw, statistics.max_raw) if statistics and statistics.has_min_max else ()
            is_bracketed[chunk.path_in_schema] = any(end.startswith((b"[", b"{")) for end in ends)
        names = self.metadata.schema.to_arrow_schema().names
        return [name for name, holder in _holders(names, columns).items() if is_bracketed.get(holder, True)]


def _holders(names: Sequence[str], columns: Sequence[str]) -> dict[str, str]:
    """The column of the file that each of `columns` is, or lies within."""
    return match_columns(names, columns) | {n: root for n, (root, _) in find_nested(names, columns).items()}


def read_schema(file: File) -> pa.Schema:
    with _opened(file) as stream:
        return _footer(stream).schema_arrow


def row_groups(file: File, wanted: ColumnSelection) -> tuple[list[RowGroup], pa.Schema, str]:
    """The blocks of a file, its schema, and a digest of its footer."""
    with _opened(file) as stream:
        parquet = _checked(file, _footer(stream), wanted)
        footer = pa.BufferOutputStream()
        parquet.metadata.write_metadata_file(footer)
        given = wanted.less(parquet.schema_arrow.names).columns if file.partitions else ()
        values = [file.partitions[key] for key in match_columns(file.partitions, given).values()]
        contents = digest(footer.getvalue().to_pybytes(), *values)
        stamp = digest(str(file.location), stream.version, contents) if isinstance(stream, Reader) else ""
    groups, rows = [], 0
    for index in range(parquet.num_row_groups):
        count = parquet.metadata.row_group(index).num_rows
        groups.append(RowGroup(file.name, range(rows, rows + count), file, index, parquet.metadata, stamp))
        rows += count
    return groups, parquet.schema_arrow, contents


def parquet_chunks(file: File, wanted: ColumnSelection) -> Iterator[ParsedChunk]:
    rows = 0
    with _opened(file) as stream:
        metadata = _checked(file, _footer(stream), wanted).metadata
        parquet = pq.ParquetFile(stream, metadata=metadata, pre_buffer=False)
        for index in range(metadata.num_row_groups):
            _prefetch(stream, metadata.row_group(index), parquet.schema_arrow.names)
            for batch in parquet.iter_batches(BLOCK_ROWS, [index], use_threads=False):
                table = pa.table(batch).replace_schema_metadata()
                yield ParsedChunk(file.name, range(rows, rows + len(table)), table, table)
                rows += len(table)


def _opened(file: File) -> AbstractContextManager[Any]:
    return file.open() if file.is_packed else file.open_unbuffered()


def _footer(stream: IO[bytes]) -> pq.ParquetFile:
    """Open only the footer. Arrow would fetch 64 KB to find it, which can be the whole of a small file."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(max(0, size - _TAIL_BYTES))
    tail = stream.read(_TAIL_BYTES)
    length = int.from_bytes(tail[:4], "little") if tail.endswith(PARQUET_MAGIC) else 0
    start = stream.seek(max(0, size - len(tail) - length))
    return pq.ParquetFile(pa.BufferReader(stream.read(size - len(tail) - start) + tail))


def _prefetch(stream: IO[bytes] | Reader, group: pq.RowGroupMetaData, names: Sequence[str]) -> None:
    """Fetch neighbouring columns of a remote file in one request, where Arrow would make one for each."""
    if isinstance(stream, Reader) and stream.is_remote:
        chunks = [group.column(index) for index in range(group.num_columns)]
        prefixes = tuple(f"{name}." for name in names)
        stream.prefetch(_span(chunk) for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes))


def _span(chunk: pq.ColumnChunkMetaData) -> range:
    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
    return range(start, start + chunk.total_compressed_size)


def _checked(file: File, parquet: pq.ParquetFile, wanted: ColumnSelection) -> pq.ParquetFile:
    names = parquet.schema_arrow.names
    with naming(file.name, range(0)):
        wanted = wanted.less(file.partitions)
        if nested := list(find_nested(names, wanted.columns)):
            names += select(parquet.schema_arrow.empty_table(), nested).column_names
        if absent := wanted.absent(names, nested=False):
            raise InputError(no_such_column(absent, names))
    return parquet
