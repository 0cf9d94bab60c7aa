"""The Criteo Display Advertising Challenge: a label, 13 counts and 26 hashed categories a row."""

import itertools
import logging
import os
import posixpath
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.csv as csv

from monolith_torch.cores import map_ahead
from monolith_torch.data.blocks import Block
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.formats.dialect import Dialect
from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.listing import data_members, list_files
from monolith_torch.data.formats.parsed import ParsedChunk
from monolith_torch.data.formats.reading import with_progress
from monolith_torch.data.loading import Loader
from monolith_torch.errors import InputError, first_line
from monolith_torch.features import Features, Number
from monolith_torch.features.columns.tabulation import select
from monolith_torch.io import Location

logger = logging.getLogger(__name__)

_COUNTS = [f"I{number}" for number in range(1, 14)]
_CATEGORIES = [f"C{number}" for number in range(1, 27)]
_COLUMNS = ("label", *_COUNTS, *_CATEGORIES)
_BLOCK_BYTES = 4 << 20
_LONGEST_LINE = 1 << 20


def criteo(path: Location, *, skip_rows: int = 0) -> Dataset:
    """Load the data of the Criteo Display Advertising Challenge.

    The id features are `C1` to `C26`, the numeric features are `I1` to `I13` after `log1p`, and the label
    is `label`. The unlabelled `test.txt` is left out of a folder or an archive.

    Args:
        path: Criteo's `train.txt`, its folder or its archive, or the same columns with a header or as
            Parquet.
        skip_rows: The number of lines to skip at the start of each file. A header with Criteo's names or
            with numbered columns needs none.

    Returns:
        The rows, in the order of the files. They have no timestamp.

    Raises:
        InputError: If there are no files, or a file lacks the label or has another layout. Plain text and
            Parquet are read in place, so a bad value in them is reported only when its rows are used.
        StorageError: If the files cannot be read from their storage.
    """
    numbers = [Number(name, transform="log1p") for name in _COUNTS]
    dialect = Dialect(skip_rows=skip_rows or None, is_fixed=True)
    loader = Loader(Features(ids=_CATEGORIES, numbers=numbers, labels=["label"]), dialect)
    found = [
        each for file in list_files(path) for each in (data_members(file) if file.is_archive else [file])
    ]
    layouts = {file: bare_layout(file, skip_rows) for file in found}
    unlabelled = [file for file, layout in layouts.items() if layout and "label" not in layout.names]
    for file in unlabelled:
        # A part that lacks its labels by mistake must not go unnoticed.
        if len(unlabelled) == len(found) or "test" not in posixpath.basename(file.path).lower():
            raise InputError(f"{file.name} has no label column, like Criteo's test.txt: it is for `predict`")
        logger.info("Skipped %s, which has no labels.", file.name)
    labelled = (file for file in found if file not in unlabelled)
    for layout, run in itertools.groupby(labelled, layouts.get):
        if layout is None:
            loader.add_files(list(run))
        else:
            for file in with_progress(list(run)):
                _add_lines(loader, file, layout)
    return loader.dataset(os.fspath(path), "criteo")


@dataclass(frozen=True)
class BareLayout:
    delimiter: str
    names: Sequence[str]
    skip_rows: int


def _add_lines(loader: Loader, file: File, layout: BareLayout) -> None:
    if not file.is_packed:
        for lines, _ in _cut(file, layout):
            loader.add_blocks([lines], lines.contents)
        return
    # A compressed file cannot be entered in the middle, so its rows are kept as they go by.
    copies = ((lines, bytes(text)) for lines, text in _cut(file, layout))
    for lines, table in map_ahead(lambda each: (each[0], each[0].parse(each[1])), copies):
        loader.add_blocks([loader.spool.add(table, file.name, lines.row_numbers)], lines.contents)


def bare_layout(file: File, skip_rows: int = 0) -> BareLayout | None:
    """Return the layout of a file whose columns are identified by position, as Criteo's are, or None."""
    lines = file.head(1 << 16).splitlines() if file.format == "text" else []
    place, line = next(
        ((n, line) for n, line in enumerate(lines) if n >= skip_rows and line.strip()), (0, b"")
    )
    for delimiter in "\t,;" if b"i1" not in line.lower() else "":
        fields = line.split(delimiter.encode())
        if len(fields) in (len(_COLUMNS), len(_COLUMNS) - 1):
            # Spark calls them _1 or _c0, and pandas 0.
            numbers = [re.sub(rb"\D", b"", field) for field in fields]
            is_header = any(numbers == [b"%d" % (n + first) for n in range(len(fields))] for first in (0, 1))
            if not is_header and not re.search(rb"\d|true|false", b"".join(fields[:1]).lower() or b"0"):
                raise InputError(
                    f"{file.name}, line {place + 1}: this is neither a row of Criteo's nor a header with "
                    "its names (label, I1, ..., C26). To read the columns by position, set "
                    f"data.skip_rows={place + 1}"
                )
            return BareLayout(delimiter, _COLUMNS[-len(fields) :], place + 1 if is_header else skip_rows)
    return None


def criteo_chunks(file: File, layout: BareLayout) -> Iterator[ParsedChunk]:
    for lines, text in _cut(file, layout):
        table = lines.parse(bytes(text), as_text=True)
        yield ParsedChunk(file.name, lines.row_numbers, table, table)


@dataclass(frozen=True, eq=False)
class _Lines(Block):
    """Whole lines: `size` bytes from `start`."""

    file: File
    layout: BareLayout
    start: int
    size: int
    checksum: int  # of their beginning

    @property
    def contents(self) -> tuple[int, int]:
        return self.size, self.checksum

    def read(self, columns: Sequence[str]) -> pa.Table:
        with self.file.open_unbuffered() as stream:
            stream.seek(self.start)
            text = stream.read(self.size)
        return select(self.parse(text), columns)

    def parse(self, text: bytes, as_text: bool = False) -> pa.Table:
        names, ragged = self.layout.names, []

        def note(row: csv.InvalidRow) -> str:
            ragged.append(row)
            return "error"

        types = {name: pa.string() if as_text or name in _CATEGORIES else pa.float64() for name in names}
        try:
            # Parsing a megabyte at a time keeps the text in the processor's cache while it becomes columns.
            table = csv.read_csv(
                pa.py_buffer(_without_spaces(text)),
                csv.ReadOptions(column_names=names, use_threads=False, block_size=_LONGEST_LINE),
                csv.ParseOptions(delimiter=self.layout.delimiter, invalid_row_handler=note),
                csv.ConvertOptions(column_types=types, null_values=[""], check_utf8=not text.isascii()),
            )
        except pa.ArrowInvalid as error:
            if not as_text:
                # The feature pipeline reads more spellings, and names the row of one that it cannot.
                return self.parse(text, as_text=True)
            if not ragged:
                raise InputError(
                    f"{self.origin}, after row {self.row_numbers[0]}: {first_line(error)}"
                ) from None
            row, fields = self.row_numbers[0] + ragged[0].number, ragged[0].actual_columns
            raise InputError(
                f"{self.origin}, row {row}: expected {len(names)} fields, found {fields}"
            ) from None
        if len(table) != len(self):
            raise InputError(f"{self.origin} changed while it was being read, or has a quote left open")
        return table


def _without_spaces(text: bytes) -> bytes:
    """No Criteo value has a space in it, so any is stray."""
    return text.replace(b" ", b"") if b" " in text else text


def _cut(file: File, layout: BareLayout) -> Iterator[tuple[_Lines, memoryview]]:
    """Yield each block of whole lines with its text. The text is a view that the next block overwrites."""
    from monolith_torch.kernels.lines import count_lines

    start, rows, buffer = 0, 0, bytearray(_BLOCK_BYTES + _LONGEST_LINE)
    view = memoryview(buffer)
    with file.open() as stream:
        start += sum(len(stream.readline(_LONGEST_LINE)) for _ in range(layout.skip_rows))
        while size := stream.readinto(view[:_BLOCK_BYTES]):  # type: ignore[attr-defined]
            rest = stream.readline(_LONGEST_LINE)
            if len(rest) == _LONGEST_LINE:
                raise InputError(
                    f"{file.name}, after row {rows}: a line is longer than {_LONGEST_LINE} bytes"
                )
            text = view[: size + len(rest)]
            text[size:] = rest
            bare = text if buffer.find(b" ", 0, len(text)) < 0 else buffer[: len(text)].replace(b" ", b"")
            if count := count_lines(np.frombuffer(bare, np.uint8)):
                numbers, checksum = range(rows, rows + count), zlib.crc32(text[:65_536])
                yield _Lines(file.name, numbers, file, layout, start, len(text), checksum), text
            start, rows = start + len(text), rows + count
