"""Packed rows found by id, as `kernels/cuckoo.py` describes them, and the simplest table of such rows."""

import secrets

import numpy as np
from numpy.typing import ArrayLike

from monolith_torch.errors import InputError
from monolith_torch.kernels import cuckoo
from monolith_torch.table.ids import as_ids
from monolith_torch.table.memory.region import Region

_BUCKET_BYTES = 8 * cuckoo.SLOTS
# A failed search for a free slot adds segments; these leave it far more than chance ever needs.
_SPARE_SEGMENTS = 16


class KeyedRows:
    """Rows of `stride` bytes. Views of them must not outlive a `reserve` or a `claim`."""

    def __init__(self, stride: int) -> None:
        self.regions = self._buckets, self._rows = Region(), Region()
        self.header = np.zeros(1, cuckoo.HEADER)
        # A secret salt means that no set of ids can be chosen to collide. Nothing stored depends on it.
        self.header[["used", "span", "salt"]] = (cuckoo.SEGMENT, 2 * cuckoo.SEGMENT, secrets.randbits(63))
        self.header["stride"] = stride
        self._most_rows = 0
        self.reserve(1)

    def __len__(self) -> int:
        return int(self.header["size"][0])

    @property
    def room(self) -> int:
        return int(self.header["room"][0])

    @property
    def rows(self) -> np.ndarray:
        return self.view(int(self.header["stride"][0]))

    @property
    def sizes(self) -> tuple[int, int]:
        """What has been written of the `regions`. Freed rows count, since they are kept for the next ones."""
        rows = max(self._most_rows, len(self))
        return int(self.header["used"][0]) * _BUCKET_BYTES, rows * int(self.header["stride"][0])

    @property
    def nbytes(self) -> int:
        return sum(self.sizes)

    @property
    def load(self) -> float:
        """The share of the slots that hold an id."""
        return len(self) / (int(self.header["used"][0]) * cuckoo.SLOTS)

    def view(self, stride: int) -> np.ndarray:
        return self._rows.view((len(self), stride), np.uint8)

    def numbers(self, ids: np.ndarray) -> np.ndarray:
        """Each id's row number, or -1."""
        numbers = np.empty(len(ids), np.int64)
        cuckoo.find(self.header, ids, numbers)
        return numbers

    def claim(self, ids: np.ndarray) -> np.ndarray:
        """Each id's row number. A new row is zeros but for its id."""
        self.reserve(len(ids))
        numbers = np.empty(len(ids), np.int64)
        cuckoo.claim(self.header, ids, numbers)
        return numbers

    def remove(self, ids: np.ndarray) -> np.ndarray:
        """Returns the row number that each id left empty, or -1. The last row has filled each gap in turn."""
        self._most_rows, gaps = max(self._most_rows, len(self)), np.empty(len(ids), np.int64)
        cuckoo.remove(self.header, ids, gaps)
        return gaps

    def reserve(self, incoming: int) -> None:
        """Set address space aside, so that kernels can add this many rows."""
        if (needed := len(self) + incoming) > cuckoo.MAX_ROWS:
            raise InputError(f"a table holds at most {cuckoo.MAX_ROWS:,} rows in one process: add servers")
        if needed > self.room:
            self._set_room(min(needed * 5 // 4, cuckoo.MAX_ROWS), int(self.header["stride"][0]))

    def widen(self, stride: int) -> None:
        """Set address space aside for rows of this length."""
        self._set_room(self.room, stride)

    def place(self) -> None:
        """Tell the kernels where the regions are."""
        self.header[["buckets_at", "rows_at"]] = self._buckets.address, self._rows.address

    def _set_room(self, rows: int, stride: int) -> None:
        needed = max(int(rows / (cuckoo.MAX_LOAD * cuckoo.SLOTS)), int(self.header["used"][0]))
        buckets = needed + _SPARE_SEGMENTS * cuckoo.SEGMENT
        try:
            self._buckets.reserve(buckets * _BUCKET_BYTES)
            self._rows.reserve(rows * stride)
        finally:
            self.place()
        self.header[["room", "bucket_room"]] = rows, buckets


class CuckooMap(KeyedRows):
    """A hash map from 64-bit keys to non-negative integers, whose methods take whole arrays.

    Examples:
        >>> rows = CuckooMap()
        >>> rows.insert([196, -1], [0, 1])
        >>> rows.find([-1, 7]).tolist()
        [1, -1]
    """

    def __init__(self) -> None:
        super().__init__(16)

    def __reduce__(self) -> tuple:
        return CuckooMap, (), self.items()

    def __setstate__(self, items: tuple[np.ndarray, np.ndarray]) -> None:
        self.insert(*items)

    def find(self, keys: ArrayLike) -> np.ndarray:
        """Looks up keys.

        Args:
            keys: Integers of any shape.

        Returns:
            Each key's value, or -1 if it is absent, as int64 in the shape of `keys`.
        """
        keys = as_ids(keys)
        values = np.empty(keys.shape, np.int64)
        cuckoo.find_values(self.header, keys.reshape(-1), values.reshape(-1))
        return values

    def insert(self, keys: ArrayLike, values: ArrayLike) -> None:
        """Sets each key's value. If a key is repeated, its last value wins.

        Args:
            keys: Integers.
            values: A non-negative integer for each key.

        Raises:
            InputError: The lengths differ, or a value is negative.
        """
        keys, values = as_ids(keys).reshape(-1), as_ids(values).reshape(-1)
        if len(keys) != len(values) or values.min(initial=0) < 0:
            raise InputError("a cuckoo map needs one value for each key, and none of them negative")
        numbers = self.claim(keys)
        self.rows.view(np.int64)[:, 1][numbers] = values

    def erase(self, keys: ArrayLike) -> int:
        """Removes keys.

        Args:
            keys: Integers, which need not be present.

        Returns:
            The number of keys that were removed.
        """
        return int((self.remove(as_ids(keys).reshape(-1)) >= 0).sum())

    def items(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns all keys and their values, as two int64 arrays in no particular order."""
        keys, values = self.rows.view(np.int64).T
        return keys.copy(), values.copy()
