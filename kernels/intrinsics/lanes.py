"""Sixteen floats to and from the narrower forms in which rows hold them.

Numba has no 16-bit floats, so a row of uint16 holds bfloat16 and one of int16 holds float16. Conversions are
integer arithmetic: LLVM's own call a function that is missing on processors without F16C. A float16 here is
always finite.
"""

from typing import Any

from llvmlite import ir
from numba import types

from monolith_torch.kernels.compiler import call_llvm

WIDTH = 16
FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
INTS = ir.VectorType(ir.IntType(32), WIDTH)
_HALVES, _BYTES = (ir.VectorType(ir.IntType(bits), WIDTH) for bits in (16, 8))
# For each type of row: its lanes in memory, their size, and their name in LLVM's functions.
STORED = {
    types.float32: (FLOATS, 4, "f32"),
    types.uint16: (_HALVES, 2, "i16"),
    types.int16: (_HALVES, 2, "i16"),
    types.int8: (_BYTES, 1, "i8"),
}
_LOST_BITS = {types.uint16: 16, types.int16: 13}  # of a float32's fraction
_REBIAS = 127 - 15  # from a float16's exponent to a float32's
_LEAST_NORMAL, _LARGEST = 2.0**-14, 65504.0


def _ints(number: int) -> Any:
    return INTS([number] * WIDTH)


def _floats(number: float) -> Any:
    return FLOATS([number] * WIDTH)


def widened(builder: Any, lanes: Any, dtype: Any) -> Any:
    if dtype == types.float32:
        return lanes
    if dtype == types.int8:
        return builder.sitofp(lanes, FLOATS)
    bits = builder.zext(lanes, INTS)
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(bits, _ints(16)), FLOATS)
    size, sign = builder.and_(bits, _ints(0x7FFF)), builder.shl(builder.and_(bits, _ints(0x8000)), _ints(16))
    normal = builder.add(builder.shl(size, _ints(13)), _ints(_REBIAS << 23))
    tiny = builder.bitcast(builder.fmul(builder.sitofp(size, FLOATS), _floats(2.0**-24)), INTS)
    is_tiny = builder.icmp_signed("<", size, _ints(1 << 10))
    return builder.bitcast(builder.or_(builder.select(is_tiny, tiny, normal), sign), FLOATS)


def narrowed(builder: Any, vector: Any, dtype: Any, noise: Any = None) -> Any:
    """Round to the nearest, and on a tie to the even one, as torch does.

    With `noise`, 32 random bits in each lane, round up or down by chances that leave the mean as it was.
    """
    if dtype == types.float32:
        return vector
    if dtype == types.uint16:
        rounded = _shifted(builder, builder.bitcast(vector, INTS), _LOST_BITS[dtype], noise)
        is_nan = builder.fcmp_unordered("uno", vector, vector)
        return builder.trunc(builder.select(is_nan, _ints(0x7FFF), rounded), _HALVES)
    size = call_llvm(builder, f"llvm.fabs.v{WIDTH}f32", FLOATS, vector)
    size = builder.select(builder.fcmp_ordered("<", size, _floats(_LARGEST)), size, _floats(_LARGEST))
    # Below the least normal number, float16s lie as far apart as just above it. So they are rounded there.
    is_tiny = builder.fcmp_ordered("<", size, _floats(_LEAST_NORMAL))
    size = builder.select(is_tiny, builder.fadd(size, _floats(_LEAST_NORMAL)), size)
    rounded = _shifted(builder, builder.bitcast(size, INTS), _LOST_BITS[dtype], noise)
    rounded = builder.sub(rounded, builder.select(is_tiny, _ints(_REBIAS + 1 << 10), _ints(_REBIAS << 10)))
    sign = builder.and_(builder.lshr(builder.bitcast(vector, INTS), _ints(16)), _ints(0x8000))
    return builder.trunc(builder.or_(rounded, sign), _HALVES)


def noise_from(builder: Any, counters: Any) -> Any:
    """MurmurHash3's finalizer, less its last step, which leaves the high bits as they are."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        counters = builder.mul(builder.xor(counters, builder.lshr(counters, _ints(shift))), _ints(factor))
    return counters


def _shifted(builder: Any, bits: Any, lost: int, noise: Any) -> Any:
    if noise is None:
        is_odd = builder.and_(builder.lshr(bits, _ints(lost)), _ints(1))
        nudge = builder.add(is_odd, _ints((1 << lost - 1) - 1))
    else:
        nudge = builder.lshr(noise, _ints(32 - lost))
    return builder.lshr(builder.add(bits, nudge), _ints(lost))
