"""Reading a user's files in whichever format each has."""

import dataclasses
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from tqdm.auto import tqdm

from monolith_torch.data.formats import duck
from monolith_torch.data.formats.cleaning import cleaned, refuse_floats
from monolith_torch.data.formats.dialect import Dialect
from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.parquet import parquet_chunks
from monolith_torch.data.formats.parsed import ColumnSelection, ParsedChunk
from monolith_torch.data.formats.skipping import SkippedRows
from monolith_torch.data.formats.text.delimited import delimited_chunks, delimited_together
from monolith_torch.data.formats.text.json_lines import json_chunks, json_together
from monolith_torch.data.formats.text.plain_copy import whole_text
from monolith_torch.errors import InputError
from monolith_torch.features.columns.nested import find_nested
from monolith_torch.features.columns.raw import match_columns, no_such_column
from monolith_torch.features.columns.tabulation import select

logger = logging.getLogger(__name__)

# A query costs milliseconds however little it reads, so files up to this size share one.
_SMALL_BYTES = 128 << 10
_FILES_A_QUERY = 256
_SECONDS_TO_A_BAR = 1


def with_progress(files: Sequence[File]) -> Iterable[File]:
    """Show a progress bar, on a terminal or in a notebook, once the files have taken a second."""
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
        self._lacking, self._files = Counter[str](), 0
        self._first_to_lack: dict[str, tuple[str, list[str]]] = {}

    @functools.cached_property
    def _connection(self) -> Any:
        return duck.connect()

    def chunks(self, files: Iterable[File]) -> Iterator[ParsedChunk]:
        """Yield all the rows in order. Only JSON may lack a feature's column, and not in every file."""
        yield from self._chunks(files)
        for name, count in self._lacking.items():
            file, names = self._first_to_lack[name]
            if count == self._files:
                raise InputError(f"{file}: {no_such_column(name, names)}")
            logger.warning("No record has %r in %s of the files, such as %s.", name, f"{count:,}", file)

    def _chunks(self, files: Iterable[File]) -> Iterator[ParsedChunk]:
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
        """Read small files in one query. If that fails, bisect down to the files that need their own."""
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
        lacking: list[str] | None = None
        for chunk in (self._with_partitions(file, chunk) for chunk in chunks if len(chunk.table)):
            with chunk.naming():
                table, empty = self._readable(chunk.table, is_all_text=file.format == "text")
            own = [*chunk.lacking, *empty]
            lacking = own if lacking is None else [name for name in lacking if name in own]
            for name in lacking:
                self._first_to_lack.setdefault(name, (file.name, chunk.written.column_names))
            yield dataclasses.replace(chunk, table=table, may_skip=not self._dialect.is_fixed)
        self._files += lacking is not None
        self._lacking.update(lacking)

    def _readable(self, table: pa.Table, is_all_text: bool) -> tuple[pa.Table, list[str]]:
        """Return the cleaned table with nested fields as columns, and the fields that no object has."""
        wanted, names = self._wanted, table.column_names
        table, empty = cleaned(table, wanted, self._dialect), []
        if nested := list(find_nested(names, wanted.columns)):
            fields = cleaned(select(table, nested), wanted, self._dialect)
            table = pa.table([*table.columns, *fields.columns], [*names, *fields.column_names])
            empty = [field.name for field in fields.schema if pa.types.is_null(field.type)]
        if absent := wanted.absent(table.column_names, nested=False):
            raise InputError(no_such_column(absent, names))
        for name, found in match_columns(names, wanted.no_fractions if is_all_text else ()).items():
            refuse_floats(name, table[found])
        return table, empty

    def _with_partitions(self, file: File, chunk: ParsedChunk) -> ParsedChunk:
        if not (partitions := file.partitions):
            return chunk
        table = file.with_partitions(chunk.table, list(partitions))
        written = file.with_partitions(chunk.written, self._wanted.columns)
        return dataclasses.replace(chunk, table=table, written=written)
