"""What Numba lacks for working with memory: prefetching, and arrays at a given address."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from monolith_torch.kernels.compiler import accessor, call_llvm, inlined, intrinsic

# How many items a loop asks for before it needs them: enough to cover a trip to main memory.
AHEAD = 48
LINE_BYTES = 64


@intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


@intrinsic
def _prefetch(typing_context: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # The second level can wait for several times as many lines at once as the first.
        for_reading, into_second_level, data_cache = map(ir.IntType(32), (0, 2, 1))
        call_llvm(
            builder,
            "llvm.prefetch.p0",
            ir.VoidType(),
            *arguments,
            for_reading,
            into_second_level,
            data_cache,
        )
        return context.get_dummy_value()

    return types.void(types.voidptr), generate


@inlined
def prefetch(array: np.ndarray, index: int, byte: int = 0) -> None:
    """Start loading the cache line of this `byte` of `array[index]`. An index out of range does no harm."""
    _prefetch(_pointer(np.int64(array.ctypes.data) + index * array.strides[0] + byte))


@inlined
def prefetch_row(matrix: np.ndarray, row: int) -> None:
    """Start loading every cache line of `matrix[row]`."""
    prefetch_front(matrix, row, matrix.strides[0])


@inlined
def prefetch_front(matrix: np.ndarray, row: int, size: int) -> None:
    """Start loading the first `size` bytes of `matrix[row]`."""
    start = np.int64(matrix.ctypes.data) + row * matrix.strides[0]
    # As many for every row, however it straddles the lines: a count that varied would be mispredicted.
    _prefetch(_pointer(start))
    _prefetch(_pointer(start + size - 1))
    if size > LINE_BYTES:
        for offset in range(LINE_BYTES, size - 1, LINE_BYTES):
            _prefetch(_pointer(start + offset))


@intrinsic
def array_at(typing_context: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """View memory that the caller keeps alive. This is how one call reaches the arrays of many tables."""
    is_vector = isinstance(shape, types.Integer)
    kind = types.Array(dtype.dtype, 1 if is_vector else len(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        sizes = [arguments[1]] if is_vector else cgutils.unpack_tuple(builder, arguments[1])
        item = context.get_constant(types.intp, context.get_abi_sizeof(context.get_data_type(kind.dtype)))
        strides = [item]
        for size in reversed(sizes[1:]):
            strides.insert(0, builder.mul(strides[0], size))
        data = builder.inttoptr(arguments[0], array.data.type)
        context.populate_array(array, data=data, shape=sizes, strides=strides, itemsize=item, meminfo=None)
        return array._getvalue()

    return kind(
        types.int64, types.int64 if is_vector else types.UniTuple(types.int64, len(shape)), dtype
    ), generate


@accessor
def field(row: np.ndarray, start: int, length: int, dtype: Any) -> np.ndarray:
    """So many values from byte `start` on of a row of bytes."""
    return array_at(np.int64(row.ctypes.data) + start, length, dtype)


@accessor
def part(row: np.ndarray, start: int, length: int) -> np.ndarray:
    """`row[start : start + length]`. A slice would clamp both ends, for every row of a loop."""
    return array_at(np.int64(row.ctypes.data) + row.itemsize * start, length, row.dtype)
