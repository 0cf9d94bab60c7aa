"""Reading a user's files in whichever format each has."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from tqdm.auto import tqdm

from monolith_torch.data.formats import duck
from monolith_torch.data.formats.cleaning import plain_numbers, refuse_floats, without_missing
from monolith_torch.data.formats.dialect import Dialect, SkippedRows
from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.parquet import parquet_chunks
from monolith_torch.data.formats.parsed import ColumnSelection, ParsedChunk
from monolith_torch.data.formats.text.delimited import delimited_chunks, delimited_together
from monolith_torch.data.formats.text.json_lines import json_chunks, json_together
from monolith_torch.data.formats.text.plain_copy import whole_text
from monolith_torch.errors import InputError
from monolith_torch.features.columns.nested import find_nested
from monolith_torch.features.columns.raw import match_columns, no_such_column
from monolith_torch.features.columns.tabulation import select

# A query costs milliseconds however little it reads, so files up to this size share one.
_SMALL_BYTES = 128 << 10
_FILES_A_QUERY = 256
_SECONDS_TO_A_BAR = 1


def with_progress(files: Sequence[File]) -> Iterable[File]:
    """With a bar, on a terminal or in a notebook, once they have taken a second."""
    return (
        tqdm(files, "reading", unit=" files", delay=_SECONDS_TO_A_BAR, disable=None)
        if len(files) > 1
        else files
    )


def read_chunks(file: File, wanted: ColumnSelection, dialect: Dialect) -> Iterator[ParsedChunk]:
    return FileReader(wanted, dialect).chunks([file])


class FileReader:
    def __init__(self, wanted: ColumnSelection, dialect: Dialect, skipped: SkippedRows | None = None) -> None:
        self._wanted, self._dialect, self.skipped = wanted, dialect, skipped or SkippedRows()

    @functools.cached_property
    def _connection(self) -> Any:
        return duck.connect()

    def chunks(self, files: Iterable[File]) -> Iterator[ParsedChunk]:
        """All the rows, in order. It is an error for a file to lack a wanted column."""
        files = iter(files)
        first = list(itertools.islice(files, 2))
        if len(first) == 1:
            yield from self._alone(first[0])
            return
        with_texts = ((file, self._small_text(file)) for file in itertools.chain(first, files))
        for (_, is_small), run in itertools.groupby(with_texts, lambda e: (e[0].format, e[1] is not None)):
            while some := list(itertools.islice(run, _FILES_A_QUERY if is_small else 1)):
                yield from self._together([each for each in some if not is_small or each[1].strip()])

    def _small_text(self, file: File) -> Any:
        return None if file.format == "parquet" else whole_text(file, self._dialect, _SMALL_BYTES)

    def _together(self, some: list[tuple[File, bytes]]) -> Iterator[ParsedChunk]:
        """Halving finds the odd ones out, which are then read as a large file is."""
        if len(some) <= 2:
            yield from itertools.chain.from_iterable(self._alone(file) for file, _ in some)
            return
        files, texts = zip(*some, strict=True)
        read = json_together if files[0].format == "json" else delimited_together
        if (chunks := read(self._connection, files, texts, self._wanted, self._dialect)) is None:
            yield from self._together(some[: len(some) // 2])
            yield from self._together(some[len(some) // 2 :])
            return
        for file, chunk in zip(files, chunks, strict=True):
            yield from self._finished(file, [chunk])

    def _alone(self, file: File) -> Iterator[ParsedChunk]:
        if file.format == "parquet":
            return self._finished(file, parquet_chunks(file, self._wanted))
        read = json_chunks if file.format == "json" else delimited_chunks
        return self._finished(file, read(self._connection, file, self._wanted, self._dialect, self.skipped))

    def _finished(self, file: File, chunks: Iterable[ParsedChunk]) -> Iterator[ParsedChunk]:
        unseen: dict[str, list[str]] | None = None
        for chunk in (chunk for chunk in chunks if len(chunk.table)):
            names = chunk.table.column_names
            chunk = self._with_partitions(file, chunk)
            with chunk.naming():
                nested = select(
                    chunk.table, list(find_nested(chunk.table.column_names, self._wanted.columns))
                )
                table = functools.reduce(
                    lambda table, name: table.append_column(name, nested[name]),
                    nested.column_names,
                    chunk.table,
                )
                if absent := self._wanted.absent(table.column_names, nested=False):
                    raise InputError(no_such_column(absent, names))
                table = self._cleaned(table, is_all_text=file.format == "text")
            empty = {field.name: names for field in nested.schema if pa.types.is_null(field.type)}
            unseen = empty if unseen is None else {name: names for name in unseen if name in empty}
            yield dataclasses.replace(chunk, table=table, may_skip=not self._dialect.is_fixed)
        # JSON in a cell has no schema, so only the whole file can show that a field is misspelled.
        for name, names in (unseen or {}).items():
            raise InputError(f"{file.name}: {no_such_column(name, names)}")

    def _with_partitions(self, file: File, chunk: ParsedChunk) -> ParsedChunk:
        if not (partitions := file.partitions):
            return chunk
        table = file.with_partitions(chunk.table, list(partitions))
        written = file.with_partitions(chunk.written, self._wanted.columns)
        return dataclasses.replace(chunk, table=table, written=written)

    def _cleaned(self, table: pa.Table, is_all_text: bool) -> pa.Table:
        wanted, dialect, names = self._wanted, self._dialect, table.column_names
        if dialect.changes_values:
            roles = {
                found: name
                for name, found in match_columns(names, [*wanted.columns, *wanted.numeric]).items()
            }
            for place, (name, texts) in enumerate(zip(names, table.columns, strict=True)):
                if texts.type in (pa.string(), pa.large_string()):
                    texts = without_missing(texts, dialect) if dialect.missing else texts
                    texts = (
                        plain_numbers(roles[name], texts, dialect)
                        if roles.get(name) in wanted.numeric
                        else texts
                    )
                    table = table.set_column(place, name, texts)
        for name, found in match_columns(names, wanted.no_fractions if is_all_text else ()).items():
            if table[found].type == pa.string():
                refuse_floats(name, table[found])
        return table
