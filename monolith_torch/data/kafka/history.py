"""A dump as training data, in which each record is treated as it would be on the topic."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from monolith_torch.data.blocks import Window, with_columns
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.parquet import row_groups
from monolith_torch.data.formats.parsed import ColumnSelection
from monolith_torch.data.kafka.records import report_skipped
from monolith_torch.data.kafka_dump import PinnedDump
from monolith_torch.data.loading import Loader
from monolith_torch.data.preparation.quantiles import checkable
from monolith_torch.data.source import Chunk
from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.features.columns.raw import RawColumns, no_such_column
from monolith_torch.features.columns.values import NEGATIVE_RATE
from monolith_torch.io import StoragePath


def read_history(dump: PinnedDump, features: Features) -> Dataset:
    """Load the files of a dump that is not empty. Each column must be in at least one of them."""
    loader = Loader(features)
    names: dict[str, None] = {}
    files = [File.at(StoragePath(url)) for url in dump.files]
    # Opening a remote file is mostly waiting.
    with ThreadPoolExecutor(16) as pool:
        for groups, schema, footer in pool.map(row_groups, files, itertools.repeat(ColumnSelection(()))):
            loader.add_row_groups(groups, footer)
            names |= dict.fromkeys(schema.names)
    name = f"the dump of {dump.topic}"
    if absent := loader.wanted.absent(list(names)):
        raise InputError(f"{name}: {no_such_column(absent, names)}")
    return _DumpedRows(**vars(loader.dataset(name, "files")))


@dataclass(frozen=True, eq=False, repr=False)
class _DumpedRows(Dataset):
    """Skips malformed records instead of raising, since nobody can correct a record in a dump."""

    malformed: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def read(self, *arguments: Any, **keywords: Any) -> Iterator[Chunk]:
        for chunk in super().read(*arguments, **keywords):
            examples, rates = chunk.examples, chunk.examples[NEGATIVE_RATE]
            yield (
                dataclasses.replace(chunk, examples=examples.filter(rates.is_valid()))
                if rates.null_count
                else chunk
            )

    def encode(self, window: Window) -> pa.Table:
        """A malformed record leaves a row of nulls, so that positions go on counting the file's rows."""
        is_good, _, encoded = self._encode_valid(window, self.features)
        return encoded if is_good.all() else encoded.take(pa.array(is_good.cumsum() - 1, mask=~is_good))

    def narrowed(self) -> Dataset:
        """Keep all the features, because whether a record is malformed depends on all its fields."""
        return self

    def _checked(self) -> Iterator[tuple[np.ndarray, pa.Table, pa.Table]]:
        for window in self.windows():
            is_good, raw, encoded = self._encode_valid(window, checkable(self.features))
            yield self._indices(window)[is_good], raw.filter(is_good), encoded

    def _column(
        self,
        window: Window,
        name: str,
        read: Callable[[RawColumns, str], np.ndarray],
        among: Sequence[str] = (),
    ) -> np.ndarray:
        return read(RawColumns(self._raw(window)), name)

    def _raw(self, window: Window) -> pa.Table:
        return with_columns(super()._raw(window), self.features.labelled_columns)

    def _encode_valid(self, window: Window, features: Features) -> tuple[np.ndarray, pa.Table, pa.Table]:
        raw, is_good = self._raw(window), np.ones(len(window), bool)
        encoded, faults = features.encode_valid(raw)
        is_good[list(faults)] = False
        for row, reason in faults.items():
            where = f"{window.block.origin} row {window.row_numbers[row] + 1}"
            report_skipped("malformed", next(self.malformed), where, reason)
        return is_good, raw, encoded
