"""Searching all slots of a bucket at once. A bucket is a row of SLOTS keys and then as many values.

Written as a loop, however free of branches, LLVM compiles a branch for each slot, and no processor can
predict those.
"""

from typing import Any

from llvmlite import ir
from numba import types

from monolith_torch.kernels.compiler import call_llvm, intrinsic

SLOTS = 4
_WORD = ir.IntType(64)
_HALF = ir.VectorType(_WORD, SLOTS)
_ZEROS = ir.Constant(_HALF, None)
_BUCKET = types.Array(types.int64, 1, "C")


def _keys_and_values(context: Any, builder: Any, bucket: Any) -> list[Any]:
    halves = builder.bitcast(context.make_array(_BUCKET)(context, builder, bucket).data, _HALF.as_pointer())
    return [builder.load(builder.gep(halves, [_WORD(half)]), align=8) for half in range(2)]


@intrinsic
def value_beside(typing_context: Any, bucket: Any, key: Any) -> Any:
    """The values of the slots that hold `key`, ORed together."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        keys, values = _keys_and_values(context, builder, arguments[0])
        wanted = _ZEROS
        for slot in range(SLOTS):
            wanted = builder.insert_element(wanted, arguments[1], _WORD(slot))
        matches = builder.select(builder.icmp_signed("==", keys, wanted), values, _ZEROS)
        return call_llvm(builder, f"llvm.vector.reduce.or.v{SLOTS}i64", _WORD, matches)

    return types.int64(_BUCKET, types.int64), generate


@intrinsic
def first_empty(typing_context: Any, bucket: Any) -> Any:
    """The first slot whose value is zero, or SLOTS if there is none."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _, values = _keys_and_values(context, builder, arguments[0])
        empty = builder.bitcast(builder.icmp_signed("==", values, _ZEROS), ir.IntType(SLOTS))
        return builder.zext(builder.cttz(empty, ir.IntType(1)(0)), _WORD)

    return types.int64(_BUCKET), generate
