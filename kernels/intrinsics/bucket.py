"""Searching all slots of a bucket at once. A bucket is a row of SLOTS tags and then as many row numbers.

Written as a loop, however free of branches, LLVM compiles a branch for each slot, and no processor can
predict those.
"""

from typing import Any

from llvmlite import ir
from numba import types

from monolith_torch.kernels.compiler import intrinsic

SLOTS = 8
_TAG = ir.IntType(32)
_TAGS = ir.VectorType(_TAG, SLOTS)
_BUCKET = types.Array(types.uint32, 1, "C")


@intrinsic
def slot_with(typing_context: Any, bucket: Any, tag: Any) -> Any:
    """The first slot that has this tag, or SLOTS if there is none."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(_BUCKET)(context, builder, arguments[0]).data
        tags = builder.load(builder.bitcast(data, _TAGS.as_pointer()), align=4)
        wanted = builder.insert_element(_TAGS(None), builder.trunc(arguments[1], _TAG), _TAG(0))
        equal = builder.icmp_unsigned("==", tags, builder.shuffle_vector(wanted, wanted, _TAGS(None)))
        first = builder.cttz(builder.bitcast(equal, ir.IntType(SLOTS)), ir.IntType(1)(0))
        return builder.zext(first, ir.IntType(64))

    return types.int64(_BUCKET, types.int64), generate
