"""Translates a function that initializes a whole weight matrix into a table's `init` options."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten


def initializer_of(init_fn: Callable[[torch.Tensor], Any], shape: tuple[int, int]) -> dict[str, Any] | None:
    """Returns `init` and `init_scale`, or None if none match. The function is run on a meta tensor."""
    weights = torch.empty(shape, device="meta")
    try:
        with _Recorder() as recorder:
            init_fn(weights)
    except (RuntimeError, TypeError):  # it needs real numbers
        return None
    if len(recorder.calls) != 1:
        return None
    operation, (target, *given) = recorder.calls[0]
    match operation, *given:
        case _ if not isinstance(target, torch.Tensor) or not target.is_meta or target.shape != shape:
            return None
        case (_aten.zero_.default,):
            return {"init": "zeros"}
        case (_aten.fill_.Scalar, value):
            return {"init": "constant", "init_scale": value}
        case (_aten.uniform_.default, low, high) if low in (high, -high):
            return {"init": "constant" if low == high else "uniform", "init_scale": high}
        # Torch leaves out the arguments at the end that have their defaults.
        case (_aten.uniform_.default, -1):
            return {"init": "uniform", "init_scale": 1.0}
        case (_aten.normal_.default,):
            return {"init": "normal", "init_scale": 1.0}
        case (_aten.normal_.default, 0, deviation):
            return {"init": "normal", "init_scale": deviation}
    return None


class _Recorder(TorchDispatchMode):
    """Notes the operations that change a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, tuple[Any, ...]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__.endswith("_"):
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))
