"""The contents of a side table: ids, or numbers, for each key."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from monolith_torch.features.ragged import Ragged

_FLOATS_AT_ONCE = 1 << 22


@dataclass(frozen=True, eq=False)
class SideTable:
    """`keys` are sorted. `values` has a row for each: its ids, or float32 of shape `[keys, size]`."""

    keys: np.ndarray = field(repr=False)
    values: Ragged | np.ndarray = field(repr=False)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "SideTable":
        keys, ids, offsets = (np.array(arrays.get(part, ()), np.int64) for part in ("keys", "ids", "offsets"))
        return cls(keys, arrays.get("numbers", Ragged(ids, offsets, arrays.get("positions"))))

    def arrays(self) -> dict[str, np.ndarray]:
        values = self.values
        if isinstance(values, np.ndarray):
            return {"keys": self.keys, "numbers": values}
        gaps = {"positions": values.positions} if values.has_gaps and values.positions is not None else {}
        return {"keys": self.keys, "ids": values.ids, "offsets": values.offsets} | gaps

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(b"/".join(array.tobytes() for array in self.arrays().values())).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SideTable) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def has(self, keys: np.ndarray) -> np.ndarray:
        return self._find(keys)[1]

    def ids_of(self, keys: np.ndarray) -> Ragged:
        """A row for each key, empty if it is unknown."""
        assert isinstance(self.values, Ragged)
        rows, found = self._find(keys)
        starts, ends = self.values.offsets[rows], self.values.offsets[rows + 1]
        return self.values.spans(starts, np.where(found, ends - starts, 0))

    def mean_of(self, keys: Ragged) -> np.ndarray:
        """For each row, the mean of the numbers of its known keys, or zeros."""
        assert isinstance(self.values, np.ndarray)
        rows, found = self._find(keys.ids)
        rows, owners = rows[found], keys.rows[found]
        sums = np.zeros((len(keys), self.values.shape[1]), np.float32)
        shares = 1 / np.bincount(owners).astype(np.float32)[owners, None]
        # In pieces, because a vector for each id of each long history would take gigabytes.
        step = _FLOATS_AT_ONCE // sums.shape[1]
        for piece in (slice(start, start + step) for start in range(0, len(rows), step)):
            targets, starts = np.unique(owners[piece], return_index=True)
            sums[targets] += np.add.reduceat(self.values[rows[piece]] * shares[piece], starts)
        return sums

    def _find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return rows, self.keys[rows] == keys
