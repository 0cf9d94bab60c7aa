"""The map from ids to row numbers."""

import secrets

import numpy as np
from numpy.typing import ArrayLike

from monolith_torch.errors import InputError
from monolith_torch.kernels import cuckoo
from monolith_torch.table.ids import as_ids
from monolith_torch.table.memory.region import Region

_BUCKET_BYTES = 16 * cuckoo.SLOTS
# A failed search for a free slot adds segments; these leave it far more than chance ever needs.
_SPARE_SEGMENTS = 16


class CuckooMap:
    """A hash map from 64-bit keys to numbers that are not negative, worked in batches.

    >>> rows = CuckooMap()
    >>> rows.insert([196, -1], [0, 1])
    >>> rows.find([-1, 7]).tolist()
    [1, -1]
    """

    def __init__(self) -> None:
        self._buckets = Region()
        self.header = np.zeros(1, cuckoo.HEADER)
        # A secret salt means that no set of keys can be chosen to collide. Nothing stored depends on it.
        self.header[["used", "span", "salt"]] = (cuckoo.SEGMENT, 2 * cuckoo.SEGMENT, secrets.randbits(63))
        self.reserve(0)

    def __len__(self) -> int:
        return int(self.header["size"][0])

    def __reduce__(self) -> tuple:
        return CuckooMap, (), self.items()

    def __setstate__(self, items: tuple[np.ndarray, np.ndarray]) -> None:
        self.insert(*items)

    @property
    def nbytes(self) -> int:
        return int(self.header["used"][0]) * _BUCKET_BYTES

    @property
    def load(self) -> float:
        """The share of the slots that hold a key."""
        return len(self) / (int(self.header["used"][0]) * cuckoo.SLOTS)

    def find(self, keys: ArrayLike) -> np.ndarray:
        """Each key's value, or -1."""
        keys = as_ids(keys)
        values = np.empty(keys.shape, np.int64)
        cuckoo.find(self.header, keys.reshape(-1), values.reshape(-1))
        return values

    def insert(self, keys: ArrayLike, values: ArrayLike) -> None:
        """Set each key's value. Of repeated keys the last wins."""
        keys, values = as_ids(keys).reshape(-1), as_ids(values).reshape(-1)
        if len(keys) != len(values) or values.min(initial=0) < 0:
            raise InputError("a cuckoo map needs one value for each key, and none of them negative")
        self.reserve(len(self) + len(keys))
        cuckoo.insert(self.header, keys, values)

    def erase(self, keys: ArrayLike) -> int:
        """Remove keys, and return how many of them were present."""
        before = len(self)
        cuckoo.erase(self.header, as_ids(keys).reshape(-1))
        return before - len(self)

    def items(self) -> tuple[np.ndarray, np.ndarray]:
        """All keys and their values, in no order."""
        buckets = self._buckets.view((int(self.header["used"][0]), 2, cuckoo.SLOTS), np.int64)
        taken = buckets[:, 1] != 0
        return buckets[:, 0][taken], buckets[:, 1][taken] - 1

    def reserve(self, keys: int) -> None:
        """Set address space aside for this many keys in all, so that kernels can grow the map."""
        needed = max(int(keys / (cuckoo.MAX_LOAD * cuckoo.SLOTS)), int(self.header["used"][0]))
        room = needed + _SPARE_SEGMENTS * cuckoo.SEGMENT
        self._buckets.reserve(room * _BUCKET_BYTES)
        self.header[["buckets_at", "room"]] = (self._buckets.address, max(room, self.header["room"][0]))
