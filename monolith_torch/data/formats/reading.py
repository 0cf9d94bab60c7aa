"""Reading a user's file in whichever format it has."""

from collections.abc import Iterator

from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.json_lines import json_pages
from monolith_torch.data.formats.pages import Dialect, Page, Wanted
from monolith_torch.data.formats.parquet import parquet_pages
from monolith_torch.data.formats.text import text_pages


def read_pages(file: File, wanted: Wanted, dialect: Dialect) -> Iterator[Page]:
    """All the rows of a file, in order. It is an error for it to lack a wanted column."""
    if file.format == "parquet":
        return parquet_pages(file, wanted)
    return (json_pages if file.format == "json" else text_pages)(file, wanted, dialect)
