"""The two baselines that let ids share rows. They exist to be compared against."""

import numpy as np

from monolith_torch.kernels.hashing.routing import hash_into
from monolith_torch.table.config import TableConfig


def collide(ids: np.ndarray, config: TableConfig) -> np.ndarray:
    """For each id, the keys of the rows whose sum stands for it: [ids, 1] or [ids, 2]."""
    assert config.buckets is not None and config.seed is not None
    if config.hashing == "hash":
        keys = np.empty(len(ids), np.int64)
        hash_into(ids, config.seed % 2**63, config.buckets, keys)
        return keys[:, None]
    buckets = np.uint64(config.buckets)
    quotients, remainders = np.divmod(ids.view(np.uint64), buckets)
    return np.column_stack([remainders, buckets + quotients % buckets]).view(np.int64)
