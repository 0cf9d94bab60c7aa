"""From files to a data set."""

import itertools
import logging
from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa

from monolith_torch.cores import map_heavy_ahead
from monolith_torch.data.blocks import FEW_ROWS, Block, Blocks, Spool, digest
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.formats.dialect import Dialect
from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.parquet import RowGroup, row_groups
from monolith_torch.data.formats.parsed import ColumnSelection, ParsedChunk
from monolith_torch.data.formats.reading import FileReader, with_progress
from monolith_torch.data.formats.skipping import SkippedRows
from monolith_torch.data.preparation.list_columns import single_columns, with_lists
from monolith_torch.data.preparation.quantiles import checkable
from monolith_torch.data.preparation.side_tables import report_keys, with_side_tables
from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.features.encoded import checksum

logger = logging.getLogger(__name__)

_PLAIN = Dialect()


class Loader:
    """Collects the blocks of a data set. Rows that cannot be read in place are validated and spooled once."""

    def __init__(self, features: Features, dialect: Dialect = _PLAIN) -> None:
        self.features, self.dialect = with_side_tables(features, dialect), dialect
        self.wanted = ColumnSelection.by(features)
        self.spool, self.skipped = Spool(), SkippedRows()
        self._reader = FileReader(self.wanted, dialect, self.skipped)
        self._blocks: list[Block] = []
        self._contents, self._rows = "", 0
        self._heads: dict[int, str] = {}
        self._looked_at: set[str] = set()

    def add_blocks(self, blocks: Sequence[Block], contents: object) -> None:
        self._blocks += blocks
        self._rows += sum(map(len, blocks))
        self._contents = self._heads[self._rows] = digest(self._contents, contents)

    def add_files(self, files: Sequence[File]) -> None:
        def is_in_place(file: File) -> bool:
            return file.format == "parquet" and not self.dialect.changes_values

        for in_place, run in itertools.groupby(with_progress(files), is_in_place):
            if not in_place:
                self.add_chunks(self._reader.chunks(run))
                continue
            for file in run:
                groups, _, footer = row_groups(file, self.wanted)
                self.add_row_groups(groups, footer)

    def add_row_groups(self, groups: Sequence[RowGroup], contents: object) -> None:
        for group in itertools.islice(filter(len, groups), 1):
            columns = [name for name in single_columns(self.features) if name not in self._looked_at]
            if suspects := group.may_hold_lists(columns):
                self.features = with_lists(self.features, first := group.read(suspects))
                for name, values in zip(first.column_names, first.columns, strict=True):
                    # A map or JSON text has no schema that would show a misspelled field.
                    if "." in name and values.null_count == len(values):
                        logger.warning("%s: none of its first rows has a value for %r.", group.origin, name)
                self._looked_at |= set(suspects) - set(self.features.number_names)
        self.add_blocks(groups, contents)

    def add_chunks(self, chunks: Iterable[ParsedChunk]) -> None:
        self.add_checked(chunks, lambda chunk: self.spool.add(chunk.table, chunk.origin, chunk.row_numbers))

    def add_checked(self, chunks: Iterable[ParsedChunk], to_block: Callable[[ParsedChunk], Block]) -> None:
        """Validate the chunks and add the block that `to_block` makes of each. A bad value raises."""

        def with_features(chunk: ParsedChunk) -> tuple[ParsedChunk, Features]:
            self.features = with_lists(self.features, chunk.select(self.features.columns))
            features = checkable(self.features)
            return chunk.good_rows(features, self.skipped) if self.dialect.skip_bad_rows else chunk, features

        def check(given: tuple[ParsedChunk, Features]) -> tuple[int, Block, pa.Table]:
            chunk, features = given
            return checksum(chunk.encode(features)), to_block(chunk), chunk.table  # sizes the read-ahead

        given = map(with_features, chunks)
        for contents, block, _ in map_heavy_ahead(check, given, lambda each: len(each[0].table) < FEW_ROWS):
            self.add_blocks([block], contents)

    def dataset(self, name: str, kind: str) -> Dataset:
        blocks = Blocks(self._blocks, self._contents)
        blocks.heads = self._heads
        if len(blocks) == 0:
            raise InputError(
                f"{name} is empty: it has no rows of data{f'. {self.skipped}' * bool(self.skipped.count)}"
            )
        self.skipped.report()
        report_keys(self.features, blocks, range(len(blocks)))
        return Dataset.of(name, kind, self.features, blocks)
