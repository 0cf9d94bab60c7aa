"""A SIMD vector of sixteen floats, so that a loop over a row is vector code at any dimension.

LLVM vectorises a plain loop only behind checks for length and aliasing, which cost more than the work on
a row of 16. Here a row is walked as

    for start in range(0, len(row), SIMD_WIDTH):
        store(row, start, load(row, start) * 2.0)

Lanes past the end of the row load as zero and are not stored. `lanes.py` has the types of row.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from monolith_torch.kernels.compiler import call_llvm, inlined, intrinsic
from monolith_torch.kernels.intrinsics.lanes import FLOATS, INTS, STORED, WIDTH, narrowed, noise_from, widened

SIMD_WIDTH = WIDTH
_INT32 = ir.IntType(32)


class _SimdVectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="SimdVector")


_simd_vector = _SimdVectorType()


@register_model(_SimdVectorType)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


def _splat(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(
        ir.Constant(ir.VectorType(scalar.type, SIMD_WIDTH), None), scalar, _INT32(0)
    )
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT32, SIMD_WIDTH), None))


def _access(
    context: Any, builder: Any, row_type: Any, row: Any, start: Any, ways: tuple[Callable[..., None], ...]
) -> None:
    """Emit the three `ways` to reach `row[start:]`, given a pointer: all lanes, one, or those of a mask.

    Masks are slow on processors without AVX-512. On others they still fetch the next line of the cache, which
    would cost a first-order weight more than its vector.
    """
    whole, single, masked = ways
    array = context.make_array(row_type)(context, builder, row)
    first = builder.gep(array.data, [start])
    pointer = builder.bitcast(first, STORED[row_type.dtype][0].as_pointer())
    left = builder.trunc(builder.sub(builder.extract_value(array.shape, 0), start), _INT32)
    with builder.if_else(builder.icmp_signed(">=", left, _INT32(SIMD_WIDTH))) as (body, tail):
        with body:
            whole(pointer)
        with tail, builder.if_else(builder.icmp_signed("==", left, _INT32(1))) as (one, several):
            with one:
                single(first)
            with several:
                masked(
                    pointer, builder.icmp_signed("<", INTS(list(range(SIMD_WIDTH))), _splat(builder, left))
                )


def _is_row(kind: Any, to_write: bool = False) -> bool:
    is_vector = isinstance(kind, types.Array) and (kind.ndim, kind.layout) == (1, "C")
    return is_vector and kind.dtype in STORED and not (to_write and kind.dtype == types.int8)


@intrinsic
def load(typing_context: Any, row: Any, start: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored, size, name = STORED[row.dtype]
        result, zeros = cgutils.alloca_once(builder, stored), stored(None)

        def whole(pointer: Any) -> None:
            builder.store(builder.load(pointer, align=size), result)

        def single(pointer: Any) -> None:
            builder.store(builder.insert_element(zeros, builder.load(pointer), _INT32(0)), result)

        def masked(pointer: Any, inside: Any) -> None:
            function = f"llvm.masked.load.v{SIMD_WIDTH}{name}.p0"
            builder.store(call_llvm(builder, function, stored, pointer, _INT32(size), inside, zeros), result)

        _access(context, builder, row, arguments[0], arguments[1], (whole, single, masked))
        return widened(builder, builder.load(result), row.dtype)

    return (_simd_vector(row, types.int64), generate) if _is_row(row) else None


def _emit_store(context: Any, builder: Any, row_type: Any, row: Any, start: Any, value: Any) -> Any:
    _, size, name = STORED[row_type.dtype]

    def whole(pointer: Any) -> None:
        builder.store(value, pointer, align=size)

    def single(pointer: Any) -> None:
        builder.store(builder.extract_element(value, _INT32(0)), pointer)

    def masked(pointer: Any, inside: Any) -> None:
        function = f"llvm.masked.store.v{SIMD_WIDTH}{name}.p0"
        call_llvm(builder, function, ir.VoidType(), value, pointer, _INT32(size), inside)

    _access(context, builder, row_type, row, start, (whole, single, masked))
    return context.get_dummy_value()


@intrinsic
def store(typing_context: Any, row: Any, start: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = narrowed(builder, _as_vector(context, builder, arguments[2], vector), row.dtype)
        return _emit_store(context, builder, row, arguments[0], arguments[1], value)

    return (types.void(row, types.int64, vector), generate) if _is_row(row, to_write=True) else None


@intrinsic
def store_stochastically(typing_context: Any, row: Any, start: Any, vector: Any, seed: Any) -> Any:
    """As `store`, where a narrow row rounds by chance. The same `seed` and place give the same chances."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.trunc(builder.add(arguments[3], arguments[1]), _INT32)
        noise = noise_from(builder, builder.add(_splat(builder, first), INTS(list(range(SIMD_WIDTH)))))
        value = narrowed(builder, arguments[2], row.dtype, noise)
        return _emit_store(context, builder, row, arguments[0], arguments[1], value)

    signature = types.void(row, types.int64, _simd_vector, types.uint64)
    return (signature, generate) if _is_row(row, to_write=True) else None


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    return (
        value if kind == _simd_vector else _splat(builder, context.cast(builder, value, kind, types.float32))
    )


def _elementwise(emit: Callable[..., Any]) -> Any:
    """An operation on two values, each of them a vector or a number."""

    @intrinsic
    def operation(typing_context: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pairs = zip(arguments, signature.args, strict=True)
            return emit(builder, *(_as_vector(context, builder, value, kind) for value, kind in pairs))

        return _simd_vector(left, right), generate

    return operation


def _define(symbol: Callable[..., Any], emit: Callable[..., Any]) -> None:
    operation = _elementwise(emit)

    @overload(symbol, strict=False, jit_options={"forceinline": True})
    def choose(left: Any, right: Any) -> Any:
        return (lambda left, right: operation(left, right)) if _simd_vector in (left, right) else None


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.fdiv)
maximum = _elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
minimum = _elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
differs = _elementwise(
    lambda builder, a, b: builder.uitofp(builder.fcmp_unordered("!=", a, b), FLOATS)
)  # 1 or 0


@intrinsic
def splat(typing_context: Any, number: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _as_vector(context, builder, arguments[0], number)

    return _simd_vector(number), generate


@intrinsic
def sqrt(typing_context: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call_llvm(builder, f"llvm.sqrt.v{SIMD_WIDTH}f32", FLOATS, arguments[0])

    return _simd_vector(_simd_vector), generate


@intrinsic
def total(typing_context: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name, zero = f"llvm.vector.reduce.fadd.v{SIMD_WIDTH}f32", ir.FloatType()(0)
        return call_llvm(builder, name, ir.FloatType(), zero, arguments[0], fastmath=("reassoc",))

    return types.float32(_simd_vector), generate


@inlined
def copy(source: np.ndarray, target: np.ndarray) -> None:
    for start in range(0, len(target), SIMD_WIDTH):
        store(target, start, load(source, start))


@inlined
def clear(target: np.ndarray) -> None:
    for start in range(0, len(target), SIMD_WIDTH):
        store(target, start, 0.0)
