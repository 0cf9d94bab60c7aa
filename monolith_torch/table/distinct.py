"""Reducing a batch's ids to the distinct ones, which are all that a store ever sees."""

import secrets

import numpy as np

from monolith_torch.kernels import distinct as kernels
from monolith_torch.table.memory import buffers
from monolith_torch.table.store import TableIds
from monolith_torch.table.threads import spread

_SALT = secrets.randbits(63)


def find_distinct(batch: TableIds) -> tuple[TableIds, np.ndarray, np.ndarray]:
    """Each table's distinct ids, how often each occurs, and each id's place among those of its table."""
    size, offsets = len(batch.ids), batch.offsets
    ids = buffers.empty((size,), np.int64)
    counts, inverse = buffers.empty((size,), np.int32), buffers.empty((size,), np.int32)
    scratch = buffers.empty((8 * size,), np.int32)
    sizes, packed = np.empty(len(batch.tables), np.int64), np.empty_like(offsets)
    spread(kernels.find_distinct, offsets, offsets, batch.ids, _SALT, scratch, ids, counts, sizes, inverse)
    kernels.close_gaps(offsets, sizes, ids, counts, packed)
    return TableIds(batch.tables, packed, ids[: packed[-1]]), counts[: packed[-1]], inverse
