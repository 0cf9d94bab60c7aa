"""How a table lies in memory. Kernels take tables as the addresses of their headers.

Rows `0 .. size` are all live. The parts of a row lie side by side, so that a step finds them on one page:
its id, its weights, its optimizer's state, and its history (see `rows/history.py`).
"""

from typing import Any

import numpy as np

from monolith_torch.kernels.compiler import accessor, inlined
from monolith_torch.kernels.counts import HEADER as COUNTS_HEADER
from monolith_torch.kernels.cuckoo import HEADER as INDEX_HEADER
from monolith_torch.kernels.intrinsics.memory import array_at, prefetch_row

NO_CLOCK = np.iinfo(np.int64).min  # times are milliseconds
MAX_SEGMENTS = 8
SUM, SQRTN, MEAN = range(3)  # a bag's sum is divided by its length to the power of half of this

_INTEGERS = (
    "index_at",
    "dim",
    "precision",  # of the weights
    "state_start",  # in bytes from the start of a row
    "history_start",
    "time_bytes",
    "marks_at",  # a byte for each row, which a change sets; 0 if nobody follows the changes
    "marks_room",
    "step",  # writes so far
    "seed",
    "initializers_at",
    "min_count",
    "counts_at",
    "sketch_at",  # a count-min sketch, if the table was loaded with one
    "sketch_words",
    "sketch_alone",  # it takes all of `sketch_bytes`, so counting goes on in it
    "sketch_bits",  # in each counter
    "sketch_additions",  # since it was last aged
    "admitted",
    "refused",
)
HEADER = np.dtype(
    [(name, np.int64) for name in _INTEGERS]
    + [("admit_probability", np.float64)]
    + [(name, np.int64, MAX_SEGMENTS) for name in ("rules", "state_starts")]
)


@inlined
def table_at(address: int) -> Any:
    return array_at(address, 1, HEADER)[0]


@inlined
def table_in_turn(tables: np.ndarray, number: int) -> Any:
    """The table that a loop has reached. The headers of the next ones are asked for meanwhile."""
    last = len(tables) - 1
    prefetch_row(array_at(tables[min(number + 2, last)], 1, HEADER), 0)
    prefetch_row(array_at(table_at(tables[min(number + 1, last)]).index_at, 1, INDEX_HEADER), 0)
    return table_at(tables[number])


@inlined
def index_of(table: Any) -> Any:
    return array_at(table.index_at, 1, INDEX_HEADER)[0]


@inlined
def counts_of(table: Any) -> Any:
    return array_at(table.counts_at, 1, COUNTS_HEADER)[0]


@accessor
def marks_of(table: Any) -> np.ndarray:
    """Empty if nobody follows the changes."""
    return array_at(table.marks_at, table.marks_room if table.marks_at else 0, np.uint8)
