"""Data sets from your own files and frames."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from monolith_torch.data.blocks import BLOCK_ROWS, TableBlock, naming
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.formats.catalogs import ENCODED_MANIFEST, encoded_files
from monolith_torch.data.formats.dialect import Dialect
from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.listing import list_files
from monolith_torch.data.formats.parquet import read_schema
from monolith_torch.data.formats.parsed import ParsedChunk
from monolith_torch.data.formats.text.json_lines import to_table
from monolith_torch.data.kafka_dump import pin_dump
from monolith_torch.data.loading import Loader
from monolith_torch.durations import Duration
from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.features.columns.raw import no_such_column
from monolith_torch.features.columns.tabulation import select
from monolith_torch.features.pipeline import Entries, Labels
from monolith_torch.io import Location

# What `encode` leaves for a reader: the features, in each Parquet file's metadata.
ENCODED_FEATURES = b"monolith_torch.features"


def files(
    path: Location | Sequence[Location],
    *,
    labels: Labels = (),
    ids: Entries = (),
    numbers: Entries = (),
    timestamp: str | None = None,
    time_format: str | None = None,
    statistics: Entries = (),
    weight: str | None = None,
    group: str | None = None,
    delay: Duration | None = None,
    features: Features | Mapping[str, Any] | None = None,
    names: Sequence[str] | None = None,
    delimiter: str | None = None,
    quote: str | None = "auto",
    escape: str | None = None,
    skip_rows: int | None = None,
    encoding: str = "utf-8",
    decimal: str = ".",
    thousands: str | None = None,
    units: Sequence[str] = (),
    missing: Sequence[str] = (),
    skip_bad_rows: bool = False,
) -> Dataset:
    """CSV, TSV, JSON Lines or Parquet: a file, a folder, a glob or a list of them, local or at a URL.

    Name the columns, or pass `features`. The output of `encode` needs neither.

    Args:
        names: The columns of a file that has no header.
        delimiter, skip_rows: What splits a line, and the lines above the table. Both are found unless given.
        quote: The mark around a field, or None if quotes are plain text. "auto" is the double quote, but
            none in a TSV whose lines are rows only that way.
        escape: What comes before a quote within a field: by default another quote.
        decimal, thousands, units: How numbers are written as text, as in "1.234,5 kg".
        missing: Text that stands for no value, in any column.
        skip_bad_rows: Whether to pass over, and count, rows that would be errors.
    """
    paths = [os.fspath(each) for each in ([path] if isinstance(path, str | os.PathLike) else path)]
    if not paths:
        raise InputError("there are no files to read")
    # Patterns may overlap.
    found = list({file.location.url: file for each in paths for file in _committed_files(each)}.values())
    chosen = _chosen(features, ids, numbers, labels, timestamp, statistics, time_format, weight, group, delay)
    stored = _stored_features(found[0])
    dialect = Dialect(
        names,
        delimiter,
        quote,
        escape,
        skip_rows,
        encoding,
        decimal,
        thousands,
        units,
        missing,
        skip_bad_rows,
    )
    loader = Loader(chosen or stored or Features(), dialect)
    loader.add_files(found)
    return loader.dataset(paths[0] + (f" and {len(paths) - 1} more" if paths[1:] else ""), "files")


def frame(
    data: Any,
    *,
    labels: Labels = (),
    ids: Entries = (),
    numbers: Entries = (),
    timestamp: str | None = None,
    time_format: str | None = None,
    statistics: Entries = (),
    weight: str | None = None,
    group: str | None = None,
    delay: Duration | None = None,
    features: Features | Mapping[str, Any] | None = None,
) -> Dataset:
    """A pandas DataFrame, a mapping of columns, or anything that Arrow takes as a table."""
    chosen = _chosen(features, ids, numbers, labels, timestamp, statistics, time_format, weight, group, delay)
    loader, name = Loader(chosen or Features()), "the frame"
    if isinstance(data, Mapping) or hasattr(data, "iloc"):
        for key in (key for key, values in data.items() if not hasattr(values, "__len__")):
            raise InputError(f"the frame's {key!r} is a single value, and needs one for each row")
        if len({len(values) for _, values in data.items()}) > 1 or len(set(data.keys())) < len(data.keys()):
            raise InputError("the columns of a frame must have one length, and different names")
        table = to_table({str(key): values for key, values in data.items()}, loader.wanted)
    else:
        table = pa.table(data)
    with naming(name, range(len(table))):
        found = select(table.slice(0, 1), loader.wanted.columns).column_names
    if absent := loader.wanted.absent(found, nested=False):
        raise InputError(f"{name}: {no_such_column(absent, table.column_names)}")
    parts = {start: table.slice(start, BLOCK_ROWS) for start in range(0, len(table), BLOCK_ROWS)}
    chunks = (ParsedChunk(name, range(start, start + len(part)), part, part) for start, part in parts.items())
    loader.add_checked(chunks, lambda chunk: TableBlock(name, chunk.row_numbers, chunk.table))
    return loader.dataset(name, "files")


def _committed_files(path: str) -> list[File]:
    """A dump's files are read in the order of their commits."""
    if (dump := pin_dump(path)) is None:
        return list_files(path)
    if not dump.files:
        raise InputError(f"{path} is empty: the dump has no records yet")
    found = {file.location.url: file for file in list_files(path)}
    return [found[url] for url in dump.files]


def _chosen(features: Features | Mapping[str, Any] | None, *parts: Any) -> Features | None:
    """`parts` are the arguments of `Features`, in their order."""
    named = dict(zip((field.name for field in dataclasses.fields(Features)), parts, strict=False))
    if features is None:
        return Features(**named) if any(named.values()) else None
    if given := [key for key, value in named.items() if value]:
        raise InputError(f"give either `features` or `{given[0]}`, not both")
    return features if isinstance(features, Features) else Features.from_json(features)


def _stored_features(file: File) -> Features | None:
    stored = (read_schema(file).metadata or {}).get(ENCODED_FEATURES) if file.format == "parquet" else None
    if stored is None:
        return None
    if encoded_files(file.location.parent) is None:
        raise InputError(
            f"{file.name} is from an `encode` that did not finish: there is no whole {ENCODED_MANIFEST}"
        )
    return Features.from_json(json.loads(stored))
