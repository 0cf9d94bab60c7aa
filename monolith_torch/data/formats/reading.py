"""Reading a user's file in whichever format it has."""

from collections.abc import Iterator

from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.json_lines import json_chunks
from monolith_torch.data.formats.parquet import parquet_chunks
from monolith_torch.data.formats.parsed import ColumnSelection, Dialect, ParsedChunk
from monolith_torch.data.formats.text import text_chunks


def read_chunks(file: File, wanted: ColumnSelection, dialect: Dialect) -> Iterator[ParsedChunk]:
    """All the rows of a file, in order. It is an error for it to lack a wanted column."""
    if file.format == "parquet":
        return parquet_chunks(file, wanted)
    return (json_chunks if file.format == "json" else text_chunks)(file, wanted, dialect)
