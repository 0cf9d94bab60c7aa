"""How every kernel is compiled: without the GIL, cached on disk, and announced when that takes a while."""

import functools
import logging
import os
import re
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

import numba
from llvmlite import ir
from numba import extending
from numba.core import caching, cgutils, event
from numba.core.runtime import rtsys

_SIBLING = re.compile(r"^from (monolith_torch\.kernels\.[\w.]+) import", re.MULTILINE)
# With no reference counting a kernel cannot allocate, and a slice of an array costs nothing.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_INTERNAL = _OPTIONS | {"no_cpython_wrapper": True}
# Numba's annotations lack some of these options, and count an intrinsic's typing context as an argument.
_njit: Any = numba.njit
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that Python calls. The caller allocates its outputs and checks its bounds."""
    # Numba's cache is keyed by name, and misses both an edited callee in another file and a change to
    # NUMBA_BOUNDSCHECK. Both go into the name.
    checked = "_checked" if numba.config.BOUNDSCHECK else ""  # type: ignore[attr-defined]
    function.__qualname__ += f"_{_source_digest(function.__module__):08x}{checked}"
    # Numba raises if it can write to none of its folders. A temporary one is no way out: loading a cache runs
    # code, and others could put one there.
    compiled = _njit(**_OPTIONS)(function)
    with suppress(RuntimeError, OSError):
        cache = _KernelCache(function)
        _check_writable(cache.cache_path)
        compiled._cache = cache
    return compiled


def subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call."""
    return _njit(**_INTERNAL)(function)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call, into its callers."""
    return _njit(forceinline=True, **_INTERNAL)(function)


def accessor(function: Callable[..., Any]) -> Callable[..., Any]:
    """Paste a function that returns an array into its callers: without reference counts a call cannot."""
    return _njit(inline="always", **_INTERNAL)(function)


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any, **flags: Any) -> Any:
    """Within an intrinsic, emit a call to one of LLVM's own functions."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, **flags)


@functools.cache
def _source_digest(name: str) -> int:
    module: Any = import_module(name)
    source = module.__loader__.get_data(module.__file__).decode()  # which reads from a zip too
    imported = [_source_digest(sibling) for sibling in _SIBLING.findall(source)]
    return zlib.crc32(f"{source}{imported}".encode())


@functools.cache
def _check_writable(folder: str) -> None:
    """For a module in a zip, Numba would find out only once it has compiled, and fail the call."""
    if folder.startswith("~"):
        raise FileNotFoundError("the user has no home, and the working directory may be anybody's")
    os.makedirs(folder, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


class _KernelCache(caching.FunctionCache):
    """Numba's own first imports all that it could compile, and SciPy. Machine code needs only the runtime."""

    def load_overload(self: Any, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


class _CompileNotice(event.Listener):
    given = False

    def on_start(self, compilation: event.Event) -> None:
        if not self.given and compilation.data["dispatcher"].__module__.startswith(__package__):
            self.given = True
            is_cached = compilation.data["dispatcher"].stats.cache_path is not None
            logging.getLogger(__name__).warning(
                "Compiling kernels; later runs load them from a cache."
                if is_cached
                else "Compiling kernels, as every run will until XDG_CACHE_HOME names a writable folder."
            )

    def on_end(self, compilation: event.Event) -> None:
        pass


event.register("numba:compile", _CompileNotice())
