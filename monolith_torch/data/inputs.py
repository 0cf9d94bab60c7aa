"""The rows that `predict` and `evaluate` score."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from monolith_torch.data.blocks import Spool
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.datasets.criteo import bare_layout, criteo_chunks
from monolith_torch.data.datasets.movielens import LIKED_FROM, ratings_dialect
from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.listing import list_files
from monolith_torch.data.formats.parsed import ColumnSelection, Dialect, ParsedChunk
from monolith_torch.data.formats.reading import read_chunks
from monolith_torch.data.formats.schemas import common_schema, conform
from monolith_torch.data.loading import Loader
from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.features.columns.raw import match_columns
from monolith_torch.io import Location


def read_inputs(
    path: Location,
    features: Features,
    *,
    kind: str,
    delimiter: str | None = None,
    skip_rows: int | None = None,
    encoding: str = "utf-8",
    decimal: str = ".",
) -> Iterator[tuple[pa.Table, pa.Table]]:
    """Blocks of the input as it is written, all of one schema, each with its features encoded.

    `kind` is that of the data the model was trained on. It names the columns of a file with no header.
    """
    files, dialect = list_files(path), Dialect(delimiter, skip_rows, encoding, decimal)
    wanted = ColumnSelection.by(features, labelled=False)
    chunks = (chunk for file in files for chunk in _chunks(file, wanted, dialect, kind))
    blocks: Iterator[tuple[pa.Table, pa.Table]]
    blocks = ((chunk.written, chunk.encode(features, labelled=False)) for chunk in chunks)
    if len(files) > 1 or files[0].format == "json":
        blocks = _of_one_schema(blocks)
    rows = 0
    for written, encoded in blocks:
        rows += len(written)
        yield written, encoded
    if rows == 0:
        raise InputError(f"{os.fspath(path)} is empty: it has no rows of data")


def read_examples(path: Location, features: Features, *, kind: str, **dialect: Any) -> Dataset:
    """The same input, with its labels."""
    if kind == "movielens" and not has_column(path, "liked", features, kind=kind, **dialect):
        labels = [
            dataclasses.replace(label, column="rating", at_least=LIKED_FROM)
            if label.column == "liked" and label.is_binary and not label.is_derived
            else label
            for label in features.label_specs
        ]
        features = dataclasses.replace(features, label_specs=tuple(labels))
    loader = Loader(features)
    for file in list_files(path):
        if file.format == "parquet":
            loader.add_file(file, Dialect(**dialect))
        else:
            loader.add_chunks(_chunks(file, loader.wanted, Dialect(**dialect), kind))
    return loader.dataset(os.fspath(path), kind)


def has_column(path: Location, name: str, features: Features, *, kind: str, **dialect: Any) -> bool:
    """Whether the input's first rows have it."""
    wanted = ColumnSelection.by(features, labelled=False)
    for file in list_files(path):
        for chunk in _chunks(file, wanted, Dialect(**dialect), kind):
            return bool(match_columns(chunk.table.column_names, [name]))
    return False


def _chunks(file: File, wanted: ColumnSelection, dialect: Dialect, kind: str) -> Iterator[ParsedChunk]:
    if kind == "criteo" and (layout := bare_layout(file)):
        return criteo_chunks(file, layout)
    if kind == "movielens" and (ratings := ratings_dialect(file)):
        dialect = dataclasses.replace(ratings, encoding=dialect.encoding)
    return read_chunks(file, wanted, dialect)


def _of_one_schema(blocks: Iterator[tuple[pa.Table, pa.Table]]) -> Iterator[tuple[pa.Table, pa.Table]]:
    """The last record can bring a new column or type, so all are read before the first is given."""
    spool, held = Spool(), []
    schemas: dict[pa.Schema, None] = {}
    for written, encoded in blocks:
        schemas[written.schema] = None
        held.append((spool.add(written), spool.add(encoded)))
    schema = common_schema(schemas)
    for written, encoded in held:
        yield conform(written.table(), schema), encoded.table()
