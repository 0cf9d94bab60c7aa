"""Kernels whose work is shared out among OpenMP threads, none of which enters Python."""

import types as python_types
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from monolith_torch.kernels.compiler import inlined, intrinsic, kernel, subroutine

# `threads` is a tuple: the size of OpenMP's team, how many of it work, and the addresses of these functions.
# Those without work still belong to it, since OpenMP would end them if it were asked for a smaller team.
FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
_SIZE, _WORKERS, _PARALLEL, _THREAD_NUMBER, _THREADS_GRANTED = range(5)
ALONE = (1, 1, 0, 0, 0)

_INT = ir.IntType(32)
_run: Any = None


def parallel_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function(first, last, *arguments)` as `kernel(threads, offsets, *arguments)`.

    Each thread gets a range of tables, `first` to `last`, with about as many ids by `offsets`. If `offsets`
    has only one element, that is a number of ids, and each thread gets an equal range of those.
    """
    # As a global, and not in a closure: that would be part of the cache's key, and differ in each process.
    launch = python_types.FunctionType(_launch.__code__, globals() | {"_run": _runner(subroutine(function))})
    launch.__module__, launch.__qualname__ = function.__module__, function.__qualname__
    launch.__name__ = function.__name__
    return kernel(launch)


def _launch(threads: tuple[int, ...], offsets: np.ndarray, *arguments: Any) -> None:
    _run((threads, offsets, arguments))


def _call_address(builder: Any, address: Any, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


@intrinsic
def _ask(typing_context: Any, address: Any) -> Any:
    return types.int32(types.int64), lambda _, builder, __, given: _call_address(builder, given[0], _INT)


@inlined
def _bound(offsets: np.ndarray, thread: int, workers: int) -> int:
    """The first table of a thread: the first whose middle is past the shares of the threads before."""
    table = 0
    while table < len(offsets) - 1:
        if thread < workers and (offsets[table] + offsets[table + 1]) * workers >= 2 * offsets[-1] * thread:
            break
        table += 1
    return table


@inlined
def _own_range(threads: tuple[int, ...], offsets: np.ndarray) -> tuple[int, int]:
    if threads[_WORKERS] == 1:
        return 0, len(offsets) - 1 if len(offsets) > 1 else offsets[0]
    thread, workers = _ask(threads[_THREAD_NUMBER]), min(threads[_WORKERS], _ask(threads[_THREADS_GRANTED]))
    if len(offsets) == 1:
        return offsets[0] * min(thread, workers) // workers, offsets[0] * min(thread + 1, workers) // workers
    return _bound(offsets, thread, workers), _bound(offsets, thread + 1, workers)


@inlined
def first_above(offsets: np.ndarray, position: int) -> int:
    """The first place in rising `offsets` that holds more than `position`, or their length."""
    low, high = 0, len(offsets)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if offsets[middle] <= position else (low, middle)
    return low


@inlined
def tables_within(offsets: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """The range of the tables that have the ids from `start` to `stop`."""
    return (first_above(offsets, start) - 1, first_above(offsets, stop - 1)) if start < stop else (0, 0)


def _emit_call(context: Any, builder: Any, function: Any, kinds: Any, values: Any) -> tuple[Any, Any]:
    """The status and the result of a compiled function."""
    function.compile(tuple(kinds))
    compiled = function.overloads[tuple(kinds)]
    context.add_linking_libs([compiled.library])
    return context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)


def _emit_thread(context: Any, module: Any, body: Any, job_type: Any) -> tuple[Any, Any, Any]:
    """The C function that each thread runs, the struct that it is given, and the kind of status there."""
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t]), "thread")
    entry.linkage = "internal"
    builder = ir.IRBuilder(entry.append_basic_block())
    job = builder.load(builder.bitcast(entry.args[0], context.get_value_type(job_type).as_pointer()))
    threads, offsets, arguments = cgutils.unpack_tuple(builder, job, 3)
    _, own = _emit_call(context, builder, _own_range, job_type[:2], (threads, offsets))
    values = (
        *cgutils.unpack_tuple(builder, own, 2),
        *cgutils.unpack_tuple(builder, arguments, len(job_type[2])),
    )
    status, _ = _emit_call(context, builder, body, (types.int64, types.int64, *job_type[2]), values)
    shared = ir.LiteralStructType([job.type, ir.LiteralStructType([field.type for field in status])])
    with cgutils.if_unlikely(builder, status.is_error):
        slot = cgutils.gep_inbounds(builder, builder.bitcast(entry.args[0], shared.as_pointer()), 0, 1)
        builder.store(cgutils.make_anonymous_struct(builder, status), slot)
    builder.ret_void()
    return entry, shared, type(status)


def _runner(body: Any) -> Any:
    @intrinsic
    def run(typing_context: Any, job_type: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            entry, shared_type, status_of = _emit_thread(context, builder.module, body, job_type)
            shared = cgutils.alloca_once(builder, shared_type, zfill=True)
            builder.store(given[0], cgutils.gep_inbounds(builder, shared, 0, 0))
            pointer = builder.bitcast(shared, cgutils.voidptr_t)
            threads = cgutils.unpack_tuple(builder, builder.extract_value(given[0], 0))
            with builder.if_else(cgutils.is_scalar_zero(builder, threads[_PARALLEL])) as (alone, together):
                with alone:
                    builder.call(entry, [pointer])
                with together:
                    size = builder.trunc(threads[_SIZE], _INT)
                    _call_address(builder, threads[_PARALLEL], ir.VoidType(), entry, pointer, size, _INT(0))
            left = builder.load(cgutils.gep_inbounds(builder, shared, 0, 1))
            status = status_of(*cgutils.unpack_tuple(builder, left))
            with cgutils.if_unlikely(builder, status.is_error):
                context.call_conv.return_status_propagate(builder, status)
            return context.get_dummy_value()

        return types.void(job_type), generate

    return run
