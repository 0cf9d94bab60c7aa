"""Logs of features or actions that are files."""

import codecs
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.data.formats.dialect import Dialect
from monolith_torch.data.formats.file import MOST_LINE_BYTES, File
from monolith_torch.data.formats.parsed import ColumnSelection
from monolith_torch.data.formats.reading import read_chunks
from monolith_torch.features.columns.raw import match_columns
from monolith_torch.features.columns.values import to_mask
from monolith_torch.streaming.joiner.files.json_text import STRING, dumped_rows, packed

BLOCK_BYTES = 4 << 20


def read_log(
    file: File, fields: Sequence[str], optional: Sequence[str]
) -> Iterator[tuple[np.ndarray, pa.Array]]:
    """Blocks of JSON records, and their lines or rows from 1. A table must have the columns `fields`.

    It may spell those and the `optional` ones in its own way. The records have the type of text, but may
    hold any bytes.
    """
    is_lines = file.format == "json" or file.head().removeprefix(codecs.BOM_UTF8).lstrip()[:1] in b"{"
    first = 1
    for records in _lines(file) if is_lines else _rows(file, fields, optional):
        filled = np.flatnonzero(np.diff(packed(records)[1]))
        if len(filled):
            yield first + filled, records.take(filled) if len(filled) < len(records) else records
        first += len(records)


def _lines(file: File) -> Iterator[pa.Array]:
    # Not through the reader of data sets, for which one bad line is the end of the file.
    with file.open() as stream:
        while text := stream.read(BLOCK_BYTES):
            text += stream.readline(MOST_LINE_BYTES + 1)
            ends = np.flatnonzero(np.frombuffer(text, np.uint8)[:-1] == ord("\n")) + 1
            bounds = np.concatenate([[0], ends, [len(text)]])
            if np.diff(bounds).max() > MOST_LINE_BYTES:
                raise file.too_long_a_line()
            buffers = [None, pa.py_buffer(bounds), pa.py_buffer(text)]
            lines = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)
            if (marked := to_mask(pc.starts_with(lines, codecs.BOM_UTF8))).any():
                lines = pc.if_else(marked, pc.binary_slice(lines, len(codecs.BOM_UTF8), len(text)), lines)
            yield pc.ascii_trim_whitespace(lines.view(STRING))


def _rows(file: File, fields: Sequence[str], optional: Sequence[str]) -> Iterator[pa.Array]:
    for page in read_chunks(file, ColumnSelection(fields, ids=fields), Dialect(is_fixed=True)):
        # Less any partitions that nobody asked for.
        table = page.table.select(range(page.written.num_columns))
        matches = match_columns(table.column_names, [*fields, *optional])
        table = table.rename_columns({found: name for name, found in matches.items()})
        step = max(1, BLOCK_BYTES * len(table) // max(1, table.nbytes))
        for start in range(0, len(table), step):
            yield dumped_rows(table.slice(start, step))
