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
    """Load a data set from CSV, TSV, JSON Lines or Parquet files.

    Name the columns to use, or pass `features`. The output of `encode` needs neither, because its files
    store their features. The suffix of a file selects its format and compression.

    Args:
        path: The data to read: a file, a folder, a glob or a list of them, local or at a URL.
        labels: The columns to predict. A plain name is a binary label that is 0 or 1 in every row. A `Label`,
            or a dict of its arguments, describes any other.
        ids: The categorical features, such as the user and the item. Each is a column name, a spec such as
            `Bag`, or a dict of a spec's arguments with its `kind`.
        numbers: The numeric features, such as a price. Each is a column name, a spec such as `Number` or
            `Vector`, or a dict of a spec's arguments.
        timestamp: The column with the time of each row.
        time_format: How the timestamp is written, if it is not ISO 8601 or unix time. It is a `strptime`
            pattern such as `%y%m%d%H`, `spreadsheet` for day numbers, or `seconds` from any origin.
        statistics: Running statistics to use as features, such as each item's click rate. Each is a
            `Statistic` or a dict of its arguments.
        weight: The column with the weight of each example.
        group: The id column, such as the user, within which grouped metrics such as `gauc` are computed.
        delay: How long after its timestamp an event becomes visible to histories and statistics. It is in
            seconds, or text such as `1h`.
        features: All the features as one `Features` object, or a dict of its arguments. It replaces the
            arguments from `labels` to `delay`.
        names: The column names, for a file that has no header. With `skip_rows=1` they replace a header.
        delimiter: The text between the fields of a line, detected by default.
        quote: The character that encloses a field, or none if quotes are plain text. `auto` is the double
            quote, except in a TSV file whose lines only parse as rows without quoting.
        escape: The character that escapes a quote inside a field, by default a second quote.
        skip_rows: The number of lines to skip at the start of each file, detected by default.
        encoding: The text encoding of the files, such as `cp1252`.
        decimal: The decimal separator in numbers, a point or a comma.
        thousands: The thousands separator in numbers, such as a comma or a space.
        units: Units to strip from numbers, such as `kg` or `$`. Nothing is converted.
        missing: Texts that stand for a missing value in any column, such as `unknown`.
        skip_bad_rows: Whether to skip and count malformed rows instead of raising an error. The log names
            the first one. A quote that is left open is still an error.

    Returns:
        The rows of all the files. A folder's files come in natural order: `day_2` before `day_10`.

    Raises:
        InputError: If there are no files or rows, an argument is invalid, a column is absent or a value is
            bad. Parquet is read in place, so a bad value in it is reported only when its rows are used.
        StorageError: If the files cannot be read from their storage.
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
    """Make a data set from a table in memory.

    Args:
        data: A pandas DataFrame, a mapping from column names to values, or anything that `pyarrow.table`
            accepts.
        labels: The columns to predict. A plain name is a binary label that is 0 or 1 in every row. A `Label`,
            or a dict of its arguments, describes any other.
        ids: The categorical features, such as the user and the item. Each is a column name, a spec such as
            `Bag`, or a dict of a spec's arguments with its `kind`.
        numbers: The numeric features, such as a price. Each is a column name, a spec such as `Number` or
            `Vector`, or a dict of a spec's arguments.
        timestamp: The column with the time of each row.
        time_format: How the timestamp is written, if it is not ISO 8601 or unix time. It is a `strptime`
            pattern such as `%y%m%d%H`, `spreadsheet` for day numbers, or `seconds` from any origin.
        statistics: Running statistics to use as features, such as each item's click rate. Each is a
            `Statistic` or a dict of its arguments.
        weight: The column with the weight of each example.
        group: The id column, such as the user, within which grouped metrics such as `gauc` are computed.
        delay: How long after its timestamp an event becomes visible to histories and statistics. It is in
            seconds, or text such as `1h`.
        features: All the features as one `Features` object, or a dict of its arguments. It replaces the
            arguments from `labels` to `delay`.

    Returns:
        The rows, in their order.

    Raises:
        InputError: If there are no rows, an argument is invalid, the columns differ in length, a column is
            absent or a value is bad.
    """
    chosen = _chosen(features, ids, numbers, labels, timestamp, statistics, time_format, weight, group, delay)
    loader, name = Loader(chosen or Features()), "the frame"
    if isinstance(data, Mapping) or hasattr(data, "iloc"):
        for key, values in data.items():
            if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
                raise InputError(f"the frame's {key!r} is a single value, and needs one for each row")
        if len({len(values) for _, values in data.items()}) > 1 or len(set(data.keys())) < len(data.keys()):
            raise InputError("the columns of a frame must have the same length, and different names")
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
    """List the files at `path`. A dump's files come in the order of their commits."""
    if (dump := pin_dump(path)) is None:
        return list_files(path)
    if not dump.files:
        raise InputError(f"{path} is empty: the dump has no records yet")
    found = {file.location.url: file for file in list_files(path)}
    return [found[url] for url in dump.files]


def _chosen(features: Features | Mapping[str, Any] | None, *parts: Any) -> Features | None:
    """Return the features that the arguments give, or None. `parts` follow the fields of `Features`."""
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
            f"{file.name} is from an `encode` that did not finish: there is no complete {ENCODED_MANIFEST}"
        )
    return Features.from_json(json.loads(stored))
