"""How every kernel is compiled: without the GIL, cached on disk, and announced when that takes a while."""

import functools
import logging
import re
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import extending
from numba.core import cgutils, event

_FOLDER = Path(__file__).resolve().parent
_SIBLING = re.compile(r"^from monolith_torch\.kernels\.(\w+) import", re.MULTILINE)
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
    digest = _source_digest(Path(sys.modules[function.__module__].__file__ or ""))
    function.__qualname__ += f"_{digest:08x}{checked}"
    return _njit(cache=True, **_OPTIONS)(function)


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
def _source_digest(path: Path) -> int:
    source = path.read_text(encoding="utf-8")
    imported = [_source_digest(_FOLDER / f"{name}.py") for name in _SIBLING.findall(source)]
    return zlib.crc32(f"{source}{imported}".encode())


class _CompileNotice(event.Listener):
    given = False

    def on_start(self, compilation: event.Event) -> None:
        if not self.given and compilation.data["dispatcher"].__module__.startswith(__package__):
            self.given = True
            logging.getLogger(__name__).warning("Compiling kernels; later runs load them from a cache.")

    def on_end(self, compilation: event.Event) -> None:
        pass


event.register("numba:compile", _CompileNotice())
