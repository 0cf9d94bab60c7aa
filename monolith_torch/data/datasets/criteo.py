"""The Criteo Display Advertising Challenge: a label, 13 counts and 26 hashed categories a row."""

import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.csv as csv

from monolith_torch.cores import map_ahead
from monolith_torch.data.blocks import Block, select
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.listing import list_files
from monolith_torch.data.formats.parsed import Dialect, ParsedChunk
from monolith_torch.data.loading import Loader
from monolith_torch.errors import InputError, first_line
from monolith_torch.features import Features, Number
from monolith_torch.io import Location

_COUNTS = [f"I{number}" for number in range(1, 14)]
_CATEGORIES = [f"C{number}" for number in range(1, 27)]
_COLUMNS = ("label", *_COUNTS, *_CATEGORIES)
_BLOCK_BYTES = 4 << 20
_LONGEST_LINE = 1 << 20


def criteo(path: Location) -> Dataset:
    """Criteo's train.txt, plain or compressed, or the same columns under a header or as Parquet."""
    numbers = [Number(name, transform="log1p") for name in _COUNTS]
    loader = Loader(Features(ids=_CATEGORIES, numbers=numbers, labels=["label"]))
    for file in list_files(path):
        if (layout := bare_layout(file)) is None:
            loader.add_file(file, Dialect())
        elif "label" not in layout.names:
            raise InputError(f"{file.name} has no label column, like Criteo's test.txt: it is for `predict`")
        elif not file.compression:
            for lines, _ in _cut(file, layout):
                loader.add_blocks([lines], lines.contents)
        else:
            # A compressed file cannot be entered in the middle, so its rows are kept as they go by.
            copies = ((lines, bytes(text)) for lines, text in _cut(file, layout))
            for lines, table in map_ahead(lambda each: (each[0], each[0].parse(each[1])), copies):
                loader.add_blocks([loader.spool.add(table, file.name, lines.row_numbers)], lines.contents)
    return loader.dataset(os.fspath(path), "criteo")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: Sequence[str]


def bare_layout(file: File) -> Layout | None:
    """The layout of a file that starts with a row of data, as Criteo's own do; otherwise None."""
    line = file.head().lstrip(b"\r\n").splitlines()[:1] if file.format == "text" else []
    for delimiter in "\t,;" if line and b"i1" not in line[0].lower() else "":
        if (fields := line[0].count(delimiter.encode()) + 1) in (len(_COLUMNS), len(_COLUMNS) - 1):
            return Layout(delimiter, _COLUMNS[-fields:])
    return None


def criteo_chunks(file: File, layout: Layout) -> Iterator[ParsedChunk]:
    for lines, text in _cut(file, layout):
        table = lines.parse(bytes(text), as_text=True)
        yield ParsedChunk(file.name, lines.row_numbers, table, table)


@dataclass(frozen=True, eq=False)
class _Lines(Block):
    """Whole lines: `size` bytes from `start`."""

    file: File
    layout: Layout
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


def _cut(file: File, layout: Layout) -> Iterator[tuple[_Lines, memoryview]]:
    """Each text is overwritten by the next."""
    from monolith_torch.kernels.lines import count_lines

    start, rows, buffer = 0, 0, bytearray(_BLOCK_BYTES + _LONGEST_LINE)
    view = memoryview(buffer)
    with file.open() as stream:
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
