"""Ids as the kernels take them: contiguous int64 bit patterns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from monolith_torch.errors import InputError


def as_ids(ids: Any) -> np.ndarray:
    """Integers, in a tensor, an array or (nested) lists, as a writable int64 array of the same shape."""
    if hasattr(ids, "is_floating_point"):
        if ids.is_floating_point():
            raise _not_integers(ids.dtype)
        ids = ids.numpy(force=True)
    elif not isinstance(ids, np.ndarray):
        ids = _from_python(ids)
    if ids.dtype == np.int64 and ids.flags.carray:
        return ids
    if ids.dtype.kind not in "iu":
        raise _not_integers(ids.dtype)
    return np.require(ids.view(np.int64) if ids.dtype == np.uint64 else ids, np.int64, ["C", "W"])


def distinct_ids(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Sorted. `np.unique` takes ten times as long."""
    ids = np.sort(np.concatenate([np.empty(0, np.int64), *parts]))
    return np.concatenate([ids[:1], ids[1:][ids[1:] != ids[:-1]]])


def _from_python(ids: Any) -> np.ndarray:
    array = np.asarray(ids)
    if array.dtype.kind in "iu":
        return array
    # NumPy makes floats of an empty list, and of one that mixes negative ids with ids past 2**63.
    exact = np.asarray(ids, dtype=object)
    for value in exact.flat:
        if (
            isinstance(value, bool)
            or not isinstance(value, int | np.integer)
            or not -(2**63) <= value < 2**64
        ):
            raise InputError(f"an id must be an integer that fits 64 bits, not {value!r}")
    return np.array([int(value) % 2**64 for value in exact.flat], np.uint64).reshape(exact.shape)


def _not_integers(dtype: object) -> InputError:
    return InputError(f"ids must be integers, not {dtype}: a float cannot hold every 64-bit id")
