"""Logs of features or actions that are files."""

import codecs
import itertools
from collections.abc import Iterator, Sequence

from monolith_torch.data.file import File
from monolith_torch.data.formats import read_pages
from monolith_torch.data.kafka_records import to_json
from monolith_torch.data.pages import Dialect, Wanted
from monolith_torch.features.cells import match_columns
from monolith_torch.streaming.events import Message

BLOCK_ROWS = 10_000


def read_log(file: File, fields: Sequence[str]) -> Iterator[list[Message]]:
    """Blocks of JSON records, numbered by line or row from 1. A table must have the columns `fields`."""
    is_lines = file.format == "json" or file.head().removeprefix(codecs.BOM_UTF8).lstrip()[:1] in b"{"
    values = _lines(file) if is_lines else _rows(file, fields)
    messages = (Message(number, None, value) for number, value in enumerate(values, 1) if value)
    while block := list(itertools.islice(messages, BLOCK_ROWS)):
        yield block


def _lines(file: File) -> Iterator[bytes]:
    # Not through the reader of data sets, for which one bad line is the end of the file.
    with file.open() as stream:
        for line in stream:
            yield line.removeprefix(codecs.BOM_UTF8).strip()


def _rows(file: File, fields: Sequence[str]) -> Iterator[bytes]:
    for page in read_pages(file, Wanted(fields, ids=fields), Dialect()):
        names = {found: name for name, found in match_columns(page.table.column_names, fields).items()}
        yield from map(to_json, page.table.rename_columns(names).to_pylist())
