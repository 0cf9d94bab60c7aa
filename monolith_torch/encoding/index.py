"""The index: the hashes of all kept feature values in one sorted array. A position is a one-hot index."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from monolith_torch.errors import CorruptFileError, InputError
from monolith_torch.features.columns.ids import read_ids
from monolith_torch.features.columns.raw import ID_RULES, RawColumns
from monolith_torch.features.columns.tabulation import tabulate
from monolith_torch.kernels import sorted_index

INDEX_FILE = "_index.npy"

# Measured by scripts/benchmarks/encoding.py: `HotCache` is faster only while it fits the CPU's cache.
MOST_CACHED_VALUES = 8_192
_CACHE_ROWS_A_VALUE = 8


def _salt(feature: str) -> int:
    return int.from_bytes(hashlib.sha256(feature.encode()).digest()[:8], "little", signed=True)


def _read_only(values: ArrayLike, dtype: type) -> np.ndarray:
    """Return a flat read-only view. Numba would compile a kernel again for a writable array."""
    view: np.ndarray = np.ascontiguousarray(values, dtype).reshape(-1).view()
    view.flags.writeable = False
    return view


def feature_keys(feature: str, ids: ArrayLike) -> np.ndarray:
    """Hash a feature's ids to keys of the index. Two ids of one feature never have the same key."""
    ids = _read_only(ids, np.int64)
    keys = np.empty(len(ids), np.uint64)
    sorted_index.feature_keys(_salt(feature), ids, keys)
    return keys


def write_index(path: Path, parts: Iterable[np.ndarray]) -> None:
    """Write sorted, consecutive parts as one .npy file, with only one part in memory at a time."""
    with path.open("wb") as file:

        def write_header(size: int) -> None:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<u8", "fortran_order": False, "shape": (size,)}
            )

        # NumPy pads the header so that the size can be rewritten in place.
        write_header(0)
        size = sum(file.write(part.data) for part in parts) // 8
        file.seek(0)
        write_header(size)


class FeatureIndex:
    """The vocabulary that `encode` builds, which maps feature values to their one-hot indices.

    Load one with `FeatureIndex.open`. `len(index)` is the number of values in it.

    Args:
        keys: The hashes of the values, as a sorted uint64 array of shape `[size]`. A value's one-hot index
            is the position of its hash.

    Examples:
        >>> index = FeatureIndex(np.sort(feature_keys("user", [7, 8])))
        >>> sorted(index.positions("user", [7, "8", "08"]).tolist())
        [-1, 0, 1]
    """

    def __init__(self, keys: np.ndarray) -> None:
        self.keys = _read_only(keys, np.uint64)
        self._directory = np.zeros(len(keys) // sorted_index.KEYS_A_RANGE + 2, np.int64)
        sorted_index.fill_directory(self.keys, self._directory)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "FeatureIndex":
        """Memory-map an index that `encode` wrote.

        Args:
            path: The output folder of `encode`, or its `_index.npy`. It must be on a local disk.

        Returns:
            The index.

        Raises:
            InputError: If the file is missing, is damaged or is not an index.
        """
        file = Path(path).expanduser()
        file = file / INDEX_FILE if file.is_dir() else file
        try:
            keys = np.lib.format.open_memmap(file, "r")
        except (OSError, ValueError) as error:
            raise CorruptFileError(f"{file} is not a complete index: {error}") from error
        if keys.dtype != np.uint64 or keys.ndim != 1:
            raise InputError(f"{file} holds {keys.dtype} {keys.shape}, and an index is a row of uint64")
        return cls(keys)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self._directory.nbytes

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return the position of each key from `feature_keys`, or -1 if it is not in the index."""
        keys = _read_only(keys, np.uint64)
        positions = np.empty(len(keys), np.int64)
        sorted_index.find(self.keys, self._directory, keys, positions)
        return positions

    def positions(self, feature: str, ids: ArrayLike) -> np.ndarray:
        """Look up the one-hot indices of a feature's values.

        Args:
            feature: The name of the feature, or the name of its table if it shares one.
            ids: The values, as integers or text, of shape `[count]`.

        Returns:
            An int64 array of shape `[count]`. It has -1 for a value that is missing, was never seen or was
                dropped by `min_count`.

        Raises:
            BadValueError: If a value is not a single id, such as a float with a fraction.
        """
        raw = tabulate({feature: ids}, [feature], {feature}, {})
        positions = np.full(len(raw), -1, np.int64)
        # The keys alone do not say under which rules they were made.
        for id_rules in range(1, ID_RULES + 1):
            present = read_ids(columns := RawColumns(raw, id_rules), feature)
            columns.raise_first()
            is_open = positions[present.rows] < 0
            positions[present.rows[is_open]] = self.find(feature_keys(feature, present.ids[is_open]))
        return positions


class HotCache:
    """A direct cache from id to position, for a feature with few distinct values."""

    def __init__(self, index: FeatureIndex, feature: str, values: int) -> None:
        self._index, self._salt = index, _salt(feature)
        self._rows = np.tile([0, *index.positions(feature, [0])], (max(1, values) * _CACHE_ROWS_A_VALUE, 1))
        self.hits = 0

    def positions(self, ids: np.ndarray) -> np.ndarray:
        index, ids = self._index, _read_only(ids, np.int64)
        positions = np.empty(len(ids), np.int64)
        self.hits += sorted_index.find_cached(
            index.keys, index._directory, self._salt, ids, self._rows, positions
        )
        return positions
