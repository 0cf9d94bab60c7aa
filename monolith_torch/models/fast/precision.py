"""Decides when a matrix product runs in bfloat16: in a trainer's step, on a CPU that is faster at it."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

# Multiplications. A smaller product does not repay the conversions.
_LARGE = 1 << 23
_is_allowed = ContextVar("is_allowed", default=False)


@contextmanager
def allowing_bfloat16(is_allowed: bool) -> Iterator[None]:
    token = _is_allowed.set(is_allowed)
    try:
        yield
    finally:
        _is_allowed.reset(token)


def gains_by_bfloat16(rows: int, weight: torch.Tensor) -> bool:
    if torch.compiler.is_compiling() or not _is_allowed.get() or not weight.is_cpu:
        return False
    return weight.dtype == torch.float32 and rows * weight.numel() >= _LARGE and has_bfloat16()


@functools.cache
def has_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. Emulating them is slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
