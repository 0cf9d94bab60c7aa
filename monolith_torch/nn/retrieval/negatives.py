"""Where a worker samples negatives from, with no call to the store."""

import numpy as np
import torch

from monolith_torch.table.change import shard_of

_SLOTS = 1 << 15
_EMPTY = np.iinfo(np.int64).min


class NegativePool:
    """Distinct items of earlier steps. Each has one slot, by its hash, until another item takes that."""

    def __init__(self) -> None:
        self.slots = np.full(_SLOTS, _EMPTY)

    def offer(self, ids: np.ndarray) -> None:
        self.slots[self._places(ids)] = ids

    def holds(self, ids: np.ndarray) -> np.ndarray:
        return self.slots[self._places(ids)] == ids

    def drop(self, ids: np.ndarray) -> None:
        self.slots[self._places(ids)] = _EMPTY

    def sample(self, count: int) -> tuple[np.ndarray, float]:
        """Returns up to `count` items, and each one's probability of being drawn."""
        held = self.slots[self.slots != _EMPTY]
        if len(held) <= count:
            return held, 1.0
        return held[torch.randperm(len(held), device="cpu")[:count].numpy()], count / len(held)

    def _places(self, ids: np.ndarray) -> np.ndarray:
        return shard_of(ids, len(self.slots))
