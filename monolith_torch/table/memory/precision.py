"""The forms in which weights are held and sent. An array's type says which it has."""

from dataclasses import dataclass

import numpy as np

from monolith_torch.errors import InputError

_SCALE_BYTES = 4
_LEVELS = 127


@dataclass(frozen=True)
class Precision:
    """`dtype` is that of arrays and files, and `lanes` that in `kernels/intrinsics/lanes.py`."""

    name: str
    number: int
    dtype: type
    lanes: type
    largest: float = np.inf

    def width(self, dim: int) -> int:
        """The elements of a row. A row of int8 ends with the bytes of the float32 that scales it."""
        return dim + _SCALE_BYTES * (self is INT8)

    def dim(self, width: int) -> int:
        return width - self.width(0)

    def row_bytes(self, dim: int) -> int:
        return self.width(dim) * np.dtype(self.dtype).itemsize

    def holds(self, weights: np.ndarray) -> bool:
        """Whether weights of any precision lie within the range of this one."""
        if self.largest == np.inf or precision_of(weights) is self:
            return True
        return bool(np.abs(_widened(weights)).max(initial=0) <= self.largest)

    def convert(self, weights: np.ndarray) -> np.ndarray:
        """Rows of any precision in this one, each value rounded to the nearest."""
        if precision_of(weights) is self:
            return weights
        floats = _widened(weights)
        if self is BFLOAT16:
            bits = floats.view(np.uint32)
            rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            return np.where(np.isnan(floats), 0x7FFF, rounded).astype(np.uint16)
        if self is INT8:
            scales = np.abs(floats).max(axis=1, keepdims=True) / np.float32(_LEVELS)
            levels = np.rint(floats / np.maximum(scales, np.finfo(np.float32).tiny))
            return np.concatenate([levels.astype(np.int8), scales.view(np.int8)], axis=1)
        return floats.astype(self.dtype, copy=False)


FLOAT32 = Precision("float32", 0, np.float32, np.float32)
FLOAT16 = Precision("float16", 1, np.float16, np.int16, largest=65504)
BFLOAT16 = Precision("bfloat16", 2, np.uint16, np.uint16)
INT8 = Precision("int8", 3, np.int8, np.int8, largest=1e38)
PRECISIONS = {each.name: each for each in (FLOAT32, FLOAT16, BFLOAT16, INT8)}
TRAINABLE = ("float32", "float16", "bfloat16")
_BY_DTYPE: dict[np.dtype, Precision] = {np.dtype(each.dtype): each for each in PRECISIONS.values()}


def precision_of(weights: np.ndarray) -> Precision:
    if weights.dtype not in _BY_DTYPE:
        raise InputError(f"weights cannot be of the type {weights.dtype}")
    return _BY_DTYPE[weights.dtype]


def _widened(weights: np.ndarray) -> np.ndarray:
    if precision_of(weights) is BFLOAT16:
        return (weights.astype(np.uint32) << 16).view(np.float32)
    if precision_of(weights) is INT8:
        return weights[:, :-_SCALE_BYTES] * weights[:, -_SCALE_BYTES:].copy().view(np.float32)
    return weights.astype(np.float32, copy=False)
