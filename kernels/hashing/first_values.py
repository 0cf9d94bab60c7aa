"""A row's first value, as a pure function of the table's seed and the id."""

from statistics import NormalDist
from typing import Any

import numpy as np

from monolith_torch.kernels.compiler import kernel, subroutine
from monolith_torch.kernels.hashing.mixing import GOLDEN, combine, mix
from monolith_torch.kernels.intrinsics.memory import array_at
from monolith_torch.kernels.layout import table_at

NORMAL, UNIFORM = range(2)
# Each column of a table has one of these, and draws `shift + scale * x` with x from its distribution.
INITIALIZER = np.dtype([("distribution", np.int32), ("shift", np.float32), ("scale", np.float32)])

# Interpolating between quantiles costs a tenth of Box-Muller. It cuts the normal off at 3.3 deviations.
_BITS = 10
_KNOTS = 2**_BITS + 1
_QUANTILES = np.array(
    [[NormalDist().inv_cdf((knot + 0.5) / _KNOTS) for knot in range(_KNOTS)], np.linspace(0, 1, _KNOTS)],
    np.float32,
)


@subroutine
def draw(table: Any, id_: int, row: np.ndarray) -> None:
    initializers = array_at(table.initializers_at, table.dim, INITIALIZER)
    stream = combine(table.seed, id_)
    for column in range(len(row)):
        stream += GOLDEN
        bits = mix(stream)
        initializer = initializers[column]
        quantiles = _QUANTILES[np.uint32(initializer.distribution)]
        knot = bits >> np.uint64(64 - _BITS)
        between = np.float32(np.int32(bits & np.uint64(0xFFFFFF))) * np.float32(2.0**-24)
        low, high = quantiles[knot], quantiles[knot + np.uint64(1)]
        row[column] = initializer.shift + initializer.scale * (low + between * (high - low))


@kernel
def draw_rows(address: int, ids: np.ndarray, rows: np.ndarray) -> None:
    for position in range(len(ids)):
        draw(table_at(address), ids[position], rows[position])
