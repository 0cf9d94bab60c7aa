"""How a table lies in memory. Kernels take tables as the addresses of their headers.

Rows `0 .. size` are all live. Row `r` is `weights[r]`, its optimizer's `state[r]`, and `meta[r]`: its id,
the event time at which it was last seen, and its usage.
"""

from typing import Any

import numpy as np

from monolith_torch.kernels.compiler import accessor, inlined
from monolith_torch.kernels.counts import HEADER as COUNTS_HEADER
from monolith_torch.kernels.cuckoo import HEADER as INDEX_HEADER
from monolith_torch.kernels.intrinsics.memory import array_at, prefetch_row

ID, SEEN, USAGE = range(3)
META_COLUMNS = 3
NO_CLOCK = np.iinfo(np.int64).min  # times are milliseconds
# Usage is the step of the last update, above a saturating count of occurrences.
COUNT_BITS = 24
MAX_COUNT = 2**COUNT_BITS - 1
MAX_SEGMENTS = 8
SUM, SQRTN, MEAN = range(3)  # a bag's sum is divided by its length to the power of half of this

_INTEGERS = (
    "index_at",
    "meta_at",
    "weights_at",
    "state_at",
    "room",  # rows reserved in those three
    "dim",
    "state_dim",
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
    "log_at",  # the ids that pushes have changed
    "log_room",
    "log_size",
    "log_before",  # a row last updated before this step is not in the log yet; 0 turns the log off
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
def meta_of(table: Any) -> np.ndarray:
    return array_at(table.meta_at, (table.room, META_COLUMNS), np.int64)


@accessor
def weights_of(table: Any) -> np.ndarray:
    return array_at(table.weights_at, (table.room, table.dim), np.float32)


@accessor
def state_of(table: Any) -> np.ndarray:
    return array_at(table.state_at, (table.room, table.state_dim), np.float32)
