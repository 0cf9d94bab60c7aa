"""Staying out of `torch.compile`'s graphs without loading the compiler, which takes as long as torch does.

Until something else has loaded it, nothing can be compiling.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
# Where `torch._disable_dynamo` keeps the function that it makes, with the compiler, at the first call.
_MADE = "__dynamo_disable"


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def eager(function: _Function) -> _Function:
    """A decorator for what `torch.compile` must run as it is."""
    disabled: Any = torch._disable_dynamo(function)
    spare_compiler(disabled)
    return disabled


def spare_compiler(disabled: Any) -> None:
    """Keep a function under `torch._disable_dynamo` from being the one that loads the compiler."""
    function = getattr(disabled, "__wrapped__", None)

    def call(*arguments: Any, **keywords: Any) -> Any:
        if not is_compiler_loaded():
            return function(*arguments, **keywords)  # type: ignore[misc]
        setattr(function, _MADE, None)
        return disabled(*arguments, **keywords)

    if function and not is_compiler_loaded():
        setattr(function, _MADE, call)
