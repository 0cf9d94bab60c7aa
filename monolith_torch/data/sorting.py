"""A stable sort of more rows than fit in memory: sort runs of them, and merge the runs from disk."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import median_high

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.data.blocks import Spool, SpooledBlock
from monolith_torch.data.formats.schemas import concatenate
from monolith_torch.data.lineage import ORIGINS

# The size of the tables that are sorted at once. A sort holds a few of them.
MEMORY_BYTES = 128 << 20
_PIECES_A_RUN = 128
_KEY, _RUN = "\0key", "\0run"

# The key, any tie and the run of a piece's first row, and the piece.
_Piece = tuple[tuple, SpooledBlock]


def sort(
    keyed: Iterable[tuple[pa.Table, np.ndarray]],
    table_bytes: float | None = None,
    folder: Path | None = None,
    ties: str | None = None,
) -> Iterator[pa.Table]:
    """Stably sort the rows of all the tables by their float64 keys, and then by the column `ties`.

    With `table_bytes`, sorted runs of that size are spilled to `folder`, and merged in several rounds if
    needed to stay within that size.
    """
    by = [_KEY, ties] if ties else [_KEY]
    runs = _sorted_runs(keyed, by, table_bytes or MEMORY_BYTES)
    head = list(itertools.islice(runs, 2))
    if len(head) < 2:
        yield from (run.drop_columns(_KEY) for run in head)
        return
    # Each run is stored in small pieces. Taking pieces in the order of their first keys is a merge that
    # holds one piece of each run: no row that is yet to be read can precede the next piece's first.
    spool, runs = Spool(folder), itertools.chain((head.pop(0) for _ in range(2)), runs)
    stored = [
        _store([run], number, by, spool, -(-len(run) // _PIECES_A_RUN)) for number, run in enumerate(runs)
    ]
    while table_bytes and len(stored) > _PIECES_A_RUN:
        spool, groups = Spool(folder), range(0, len(stored), _PIECES_A_RUN)
        parts = [stored[start : start + _PIECES_A_RUN] for start in groups]
        stored = [
            _store(_merge(part, by), number, by, spool, median_high(len(run[0][1]) for run in part))
            for number, part in enumerate(parts.pop(0) for _ in groups)
        ]
    yield from (table.drop_columns(_KEY) for table in _merge(stored, by))


def _sorted_runs(
    keyed: Iterable[tuple[pa.Table, np.ndarray]], by: list[str], most_bytes: float
) -> Iterator[pa.Table]:
    held, size = [], 0
    for table, keys in keyed:
        held.append(table.append_column(_KEY, pa.array(keys)))
        # Where runs end decides the blocks, and so what a saved position means: origins must not move it.
        size += held[-1].nbytes - (table[ORIGINS].nbytes if ORIGINS in table.column_names else 0)
        if size >= most_bytes:
            run, held, size = _in_order(concatenate(held), by), [], 0
            yield run
    if held:
        yield _in_order(concatenate(held), by)


def _in_order(table: pa.Table, by: list[str]) -> pa.Table:
    return table.take(_order(table, by))


def _order(table: pa.Table, by: list[str]) -> np.ndarray:
    """NumPy's fast sort is not stable, so Arrow puts the rows with equal keys in order."""
    keys = table[_KEY].to_numpy()
    order = np.argsort(keys)
    keys = keys[order]
    is_same = keys[1:] == keys[:-1]
    is_tied = np.append(is_same, False) | np.append(False, is_same)
    if len(keys) and is_tied.any():
        rows = np.sort(order[is_tied])
        tied = table.select(by).take(rows)
        order[is_tied] = rows[pc.sort_indices(tied, [(name, "ascending") for name in by])]
    return order


def _store(tables: Iterable[pa.Table], number: int, by: list[str], spool: Spool, rows: int) -> list[_Piece]:
    pieces = []
    for table in tables:
        table = table.append_column(_RUN, pa.array(np.full(len(table), number, np.int32)))
        starts = range(0, len(table), rows)
        pieces += [(_row(table, [*by, _RUN], at), spool.add(table.slice(at, rows))) for at in starts]
    return pieces


def _row(table: pa.Table, names: list[str], row: int) -> tuple:
    return tuple(table[name][row].as_py() for name in names)


def _merge(runs: list[list[_Piece]], by: list[str]) -> Iterator[pa.Table]:
    pieces = sorted(itertools.chain.from_iterable(runs), key=lambda piece: piece[0])
    by, step = [*by, _RUN], max(_PIECES_A_RUN // 2, len(runs) - 1)
    held: list[pa.Table] = []
    for start in range(0, len(pieces), step):
        table = concatenate(held + [block.table() for _, block in pieces[start : start + step]])
        table = table.combine_chunks()
        order, ready = _order(table, by), len(table)
        if start + step < len(pieces):
            ready = bisect.bisect(order, pieces[start + step][0], key=partial(_row, table, by))
        held = [table.take(order[ready:])]
        yield table.drop_columns(_RUN).take(order[:ready])
