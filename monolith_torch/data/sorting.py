"""A stable sort of more rows than fit in memory: sort runs of them, and merge the runs from disk."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from monolith_torch.data.blocks import Spool, SpooledBlock
from monolith_torch.data.formats.schemas import concatenate
from monolith_torch.data.lineage import ORIGINS

# The size of the tables that are sorted at once. A sort holds a few of them.
MEMORY_BYTES = 128 << 20
_PIECES_A_RUN = 128
_KEY, _RUN = "\0key", "\0run"


def sort(keyed: Iterable[tuple[pa.Table, np.ndarray]]) -> Iterator[pa.Table]:
    """The rows of all the tables in the order of their float64 keys. Equal keys keep their order."""
    runs = _sorted_runs(keyed)
    head = list(itertools.islice(runs, 2))
    if len(head) < 2:
        yield from (run.drop_columns(_KEY) for run in head)
        return
    spool = Spool()
    # Each run is stored in small pieces. Taking pieces in the order of their first keys is a merge that
    # holds one piece of each run: no row that is yet to be read can precede the next piece's first.
    pieces: list[tuple[float, int, SpooledBlock]] = []
    for number, run in enumerate(itertools.chain((head.pop(0) for _ in range(2)), runs)):
        step = -(-len(run) // _PIECES_A_RUN)
        for start in range(0, len(run), step):
            piece = run.slice(start, step)
            piece = piece.append_column(_RUN, pa.array(np.full(len(piece), number, np.int32)))
            pieces.append((piece[_KEY][0].as_py(), number, spool.add(piece)))
    pieces.sort(key=lambda piece: piece[:2])
    yield from _merge(pieces, step=max(_PIECES_A_RUN // 2, number))


def _sorted_runs(keyed: Iterable[tuple[pa.Table, np.ndarray]]) -> Iterator[pa.Table]:
    held, size = [], 0
    for table, keys in keyed:
        held.append(table.append_column(_KEY, pa.array(keys)))
        # Where runs end decides the blocks, and so what a saved position means: origins must not move it.
        size += held[-1].nbytes - (table[ORIGINS].nbytes if ORIGINS in table.column_names else 0)
        if size >= MEMORY_BYTES:
            yield _in_order(held)
            held, size = [], 0
    if held:
        yield _in_order(held)


def _in_order(tables: list[pa.Table]) -> pa.Table:
    table = concatenate(tables)
    return table.take(np.argsort(table[_KEY].to_numpy(), kind="stable"))


def _merge(pieces: list[tuple[float, int, SpooledBlock]], step: int) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    for start in range(0, len(pieces), step):
        table = concatenate(held + [block.table() for _, _, block in pieces[start : start + step]])
        keys, runs = table[_KEY].to_numpy(), table[_RUN].to_numpy()
        order, ready = np.lexsort((runs, keys)), len(table)
        if start + step < len(pieces):
            key, run, _ = pieces[start + step]
            ready = int(np.count_nonzero((keys < key) | ((keys == key) & (runs <= run))))
        held = [table.take(order[ready:])]
        yield table.drop_columns([_KEY, _RUN]).take(order[:ready])
