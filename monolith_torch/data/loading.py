"""From files to a data set."""

from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa

from monolith_torch.cores import map_ahead
from monolith_torch.data.blocks import Block, Blocks, Spool, digest
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.parquet import row_groups
from monolith_torch.data.formats.parsed import ColumnSelection, Dialect, ParsedChunk
from monolith_torch.data.formats.reading import read_chunks
from monolith_torch.data.preparation import checkable, with_bags, with_side_tables
from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.features.encoded import checksum


class Loader:
    """Gathers the blocks of a data set. What cannot be read in place is checked and spooled, once."""

    def __init__(self, features: Features) -> None:
        if not features.labels:
            raise InputError("there is nothing to predict: name at least one column in `labels`")
        self.features = with_side_tables(features)
        self.wanted = ColumnSelection.by(features)
        self.spool = Spool()
        self._blocks: list[Block] = []
        self._contents, self._rows = "", 0
        self._heads: dict[int, str] = {}

    def add_blocks(self, blocks: Sequence[Block], contents: object) -> None:
        self._blocks += blocks
        self._rows += sum(map(len, blocks))
        self._contents = self._heads[self._rows] = digest(self._contents, contents)

    def add_file(self, file: File, dialect: Dialect) -> None:
        if file.format == "parquet":
            groups, schema, footer = row_groups(file, self.wanted)
            self.features = with_bags(self.features, schema)
            self.add_blocks(groups, footer)
        else:
            self.add_chunks(read_chunks(file, self.wanted, dialect))

    def add_chunks(self, chunks: Iterable[ParsedChunk]) -> None:
        self.add_checked(chunks, lambda chunk: self.spool.add(chunk.table, chunk.origin, chunk.row_numbers))

    def add_checked(self, chunks: Iterable[ParsedChunk], to_block: Callable[[ParsedChunk], Block]) -> None:
        """Raises for a bad value."""

        def with_features(chunk: ParsedChunk) -> tuple[ParsedChunk, Features]:
            self.features = with_bags(self.features, chunk.select(self.features.columns).schema)
            return chunk, checkable(self.features)

        def check(given: tuple[ParsedChunk, Features]) -> tuple[int, Block, pa.Table]:
            chunk, features = given
            return checksum(chunk.encode(features)), to_block(chunk), chunk.table  # whose size sets the pace

        for contents, block, _ in map_ahead(check, map(with_features, chunks)):
            self.add_blocks([block], contents)

    def dataset(self, name: str, kind: str) -> Dataset:
        blocks = Blocks(self._blocks, self._contents)
        blocks.heads = self._heads
        if len(blocks) == 0:
            raise InputError(f"{name} is empty: it has no rows of data")
        return Dataset.of(name, kind, self.features, blocks)
