"""Logs of features or actions that are files."""

import codecs
from collections.abc import Iterator, Sequence

from monolith_torch.data.formats.file import MOST_LINE_BYTES, File
from monolith_torch.data.formats.parsed import ColumnSelection, Dialect
from monolith_torch.data.formats.reading import read_chunks
from monolith_torch.data.kafka.records import Unreadable, to_json
from monolith_torch.features.columns.raw import match_columns
from monolith_torch.streaming.events import MOST_RECORD_BYTES, Message

BLOCK_ROWS = 10_000
_BLOCK_BYTES = 16 << 20


def read_log(file: File, fields: Sequence[str]) -> Iterator[list[Message]]:
    """Blocks of JSON records, numbered by line or row from 1. A table must have the columns `fields`."""
    is_lines = file.format == "json" or file.head().removeprefix(codecs.BOM_UTF8).lstrip()[:1] in b"{"
    values = _lines(file) if is_lines else _rows(file, fields)
    block: list[Message] = []
    size = 0
    for number, value in enumerate(values, 1):
        if len(value) > MOST_RECORD_BYTES:
            # Parsed, it could take fifty times its size.
            value = Unreadable.of(
                value[: MOST_RECORD_BYTES // 2], f"it is longer than {MOST_RECORD_BYTES:,} bytes"
            )
        if value:
            block.append(Message(number, None, value))
            size += len(value)
        if len(block) == BLOCK_ROWS or size > _BLOCK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block


def _lines(file: File) -> Iterator[bytes]:
    # Not through the reader of data sets, for which one bad line is the end of the file.
    with file.open() as stream:
        while line := stream.readline(MOST_LINE_BYTES + 1):
            if len(line) > MOST_LINE_BYTES:
                raise file.too_long_a_line()
            yield line.removeprefix(codecs.BOM_UTF8).strip()


def _rows(file: File, fields: Sequence[str]) -> Iterator[bytes]:
    for page in read_chunks(file, ColumnSelection(fields, ids=fields), Dialect()):
        names = {found: name for name, found in match_columns(page.table.column_names, fields).items()}
        yield from map(to_json, page.table.rename_columns(names).to_pylist())
