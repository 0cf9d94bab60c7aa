"""The rows that `predict` and `evaluate` score."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from monolith_torch.data.blocks import Spool
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.datasets.criteo import BareLayout, bare_layout, criteo_chunks
from monolith_torch.data.datasets.movielens import LIKED_FROM, ratings_dialect
from monolith_torch.data.formats.dialect import Dialect
from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.listing import list_files
from monolith_torch.data.formats.parsed import ColumnSelection, ParsedChunk
from monolith_torch.data.formats.reading import FileReader, with_progress
from monolith_torch.data.formats.schemas import common_schema, conform
from monolith_torch.data.formats.skipping import SkippedRows
from monolith_torch.data.loading import Loader
from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.io import Location


def read_inputs(
    path: Location, features: Features, *, kind: str, **options: Any
) -> Iterator[tuple[pa.Table, pa.Table, pa.Table]]:
    """Yield each block of the input three ways: as written, as the features' raw columns, and encoded.

    The tables as written all have one schema. `kind` is the reader of the model's training data, which
    determines the columns of a file with no header.
    """
    files, dialect, skipped = list_files(path), Dialect(**options), SkippedRows()
    chunks = _chunks(files, ColumnSelection.by(features, labelled=False), dialect, kind, skipped)
    if dialect.skip_bad_rows:
        chunks = (chunk.good_rows(features, skipped, labelled=False) for chunk in chunks)
    blocks: Iterator[Any]
    blocks = (
        (c.written, c.select(features.readable_columns(False)), c.encode(features, labelled=False))
        for c in chunks
    )
    if len(files) > 1 or files[0].format == "json":
        blocks = _of_one_schema(blocks)
    rows = 0
    for block in blocks:
        rows += len(block[0])
        yield block
    skipped.report()
    if rows == 0:
        raise InputError(f"{os.fspath(path)} is empty: it has no rows of data")


def read_examples(path: Location, features: Features, *, kind: str, **options: Any) -> Dataset:
    """Load the same kind of input as `read_inputs`, with its labels, as a data set."""
    if kind == "movielens" and not has_column(path, "liked", features, kind=kind, **options):
        labels = [
            dataclasses.replace(label, column="rating", at_least=LIKED_FROM)
            if label.column == "liked" and label.is_binary and not label.is_derived
            else label
            for label in features.label_specs
        ]
        features = dataclasses.replace(features, label_specs=tuple(labels))
    loader, files = Loader(features, Dialect(**options)), list_files(path)
    if kind == "files" or all(file.format == "parquet" for file in files):
        loader.add_files(files)
    else:
        loader.add_chunks(_chunks(files, loader.wanted, loader.dialect, kind, loader.skipped))
    return loader.dataset(os.fspath(path), kind)


def has_column(path: Location, name: str, features: Features, *, kind: str, **options: Any) -> bool:
    """Whether the first rows of the input have the column `name`."""
    wanted = ColumnSelection.by(features, labelled=False)
    for file in list_files(path):
        for chunk in _chunks([file], wanted, Dialect(**options), kind, SkippedRows()):
            return chunk.select([name]).num_columns > 0
    return False


def _chunks(
    files: Sequence[File], wanted: ColumnSelection, dialect: Dialect, kind: str, skipped: SkippedRows
) -> Iterator[ParsedChunk]:
    def layout_of(file: File) -> BareLayout | Dialect:
        if kind == "criteo" and not dialect.names:
            return bare_layout(file, dialect.skip_rows or 0) or dialect
        if kind == "movielens" and not dialect.names and (ratings := ratings_dialect(file)):
            return dataclasses.replace(dialect, names=ratings.names, delimiter=ratings.delimiter)
        return dialect

    for layout, run in itertools.groupby(with_progress(files), layout_of):
        if isinstance(layout, Dialect):
            yield from FileReader(wanted, layout, skipped).chunks(run)
        else:
            yield from itertools.chain.from_iterable(criteo_chunks(file, layout) for file in run)


def _of_one_schema(blocks: Iterator[tuple[pa.Table, ...]]) -> Iterator[tuple[pa.Table, ...]]:
    """The last record can bring a new column or type, so all are read before the first is given."""
    spool, held = Spool(), []
    schemas: dict[pa.Schema, None] = {}
    for tables in blocks:
        schemas[tables[0].schema] = None
        held.append(list(map(spool.add, tables)))
    schema = common_schema(schemas) if len(schemas) > 1 else next(iter(schemas), None)
    for written, *others in held:
        yield conform(written.table(), schema), *(each.table() for each in others)
