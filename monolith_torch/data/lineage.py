"""Tracking which loaded row each row is, through any slice, reordering, sampling or selection.

A row's *origins* are indices of loaded rows: first its own, then those of neighbouring negatives that
sampling dropped. Training on the row marks all of them as done.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from monolith_torch.data.blocks import BLOCK_ROWS, Block, Blocks, Lineage, Spool, Window
from monolith_torch.features.ragged import Ragged

ORIGINS, SOURCE_ROW = "\0origins", "\0source row"


def lineage_of(blocks: Blocks) -> Lineage:
    if blocks.lineage:
        return blocks.lineage
    rows = range(len(blocks))
    return Lineage(
        blocks, Blocks((_Numbers("", rows[at : at + BLOCK_ROWS]) for at in rows[::BLOCK_ROWS]), "")
    )


def read_origins(lineage: Lineage, spans: Iterable[range]) -> Ragged:
    origins = lineage.origins
    tables = [origins.read(window, [ORIGINS]) for span in spans for window in origins.windows(span)]
    return Ragged.from_arrow(pa.concat_tables(tables)[ORIGINS])


def spooled(tables: Iterable[pa.Table], name: str, fingerprint: str, source: Blocks) -> Blocks:
    """Spool tables that have the column `ORIGINS`, which is stored separately so it can be read alone."""
    spool, origins = Spool(), []

    def rows() -> Iterator[pa.Table]:
        for table in tables:
            origins.extend(spool.extend([table.select([ORIGINS])], name))
            yield table.drop_columns(ORIGINS)

    blocks = spool.extend(rows(), name)
    return Blocks(blocks, fingerprint, Lineage(source, Blocks(origins, "")))


def thinned(parts: Iterable[tuple[pa.Table, np.ndarray]]) -> Iterator[pa.Table]:
    """Filter each table by its mask. The origins of a dropped row move to a neighbouring row that is kept."""
    last: tuple[pa.Table, np.ndarray, np.ndarray] | None = None
    orphans: list[np.ndarray] = []

    def adopting(table: pa.Table, ids: np.ndarray, starts: np.ndarray) -> pa.Table:
        ids = np.concatenate([ids, *orphans])
        orphans.clear()
        return table.append_column(ORIGINS, Ragged(ids, np.append(starts, len(ids))).to_arrow())

    for table, keep in parts:
        origins = Ragged.from_arrow(table[ORIGINS])
        starts = origins.offsets[:-1][keep]
        orphans.append(origins.ids[: starts[0] if len(starts) else None])
        if len(starts):
            if last:
                yield adopting(*last)
            last = table.drop_columns(ORIGINS).filter(keep), origins.ids[starts[0] :], starts - starts[0]
    if last:
        yield adopting(*last)


def selected(blocks: Blocks, span: range, keep: np.ndarray, fingerprint: str) -> Blocks:
    """The rows of `span` that the mask keeps. Nothing is read or copied."""

    def parts(whole: Blocks) -> Iterator[Block]:
        for window in whole.windows(span):
            own, numbers = keep[window.row - span.start :][: len(window)], window.row_numbers
            if not own.all():
                places = np.flatnonzero(own)
                numbers = numbers.start + places if isinstance(numbers, range) else numbers[places]
            yield _Selection(window.block.origin, numbers, whole, window, own)

    lineage = lineage_of(blocks)
    return Blocks(parts(blocks), fingerprint, Lineage(lineage.source, Blocks(parts(lineage.origins), "")))


@dataclass(frozen=True, eq=False)
class _Numbers(Block):
    def read(self, columns: Sequence[str]) -> pa.Table:
        places = np.arange(len(self) + 1)
        return pa.table({ORIGINS: Ragged(places[:-1] + self.row_numbers[0], places).to_arrow()})


@dataclass(frozen=True, eq=False)
class _Selection(Block):
    whole: Blocks
    window: Window
    keep: np.ndarray

    portable = False

    def read(self, columns: Sequence[str]) -> pa.Table:
        table = self.whole.read(self.window, columns)
        return table if len(self) == len(self.window) else table.filter(self.keep)
