"""The `loss` key: a name, a `_target_` with its arguments, or one of those for each label."""

import inspect
import pkgutil
from collections.abc import Mapping
from functools import partial
from typing import Any

from monolith_torch.errors import InputError, first_line


def build_loss(setting: Any) -> Any:
    if setting is None:
        return None
    if isinstance(setting, Mapping) and "_target_" not in setting:
        return {label: build_loss(each) for label, each in setting.items()}
    arguments = dict(setting) if isinstance(setting, Mapping) else {"_target_": setting}
    target = arguments.pop("_target_")
    try:
        found = pkgutil.resolve_name(target)
        if str(getattr(found, "__module__", "")).startswith("torch."):
            arguments |= _as_tensors(
                {key: arguments[key] for key in arguments.keys() & {"weight", "pos_weight"}}
            )
        if inspect.isclass(found):
            return found(**arguments)
        inspect.signature(found).bind_partial(**arguments)
        return partial(found, **arguments)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"the loss {target!r} cannot be built: {first_line(error)}. Name a class or a function, "
            "as in loss=torch.nn.HuberLoss"
        ) from error


def _as_tensors(settings: Mapping[str, Any]) -> dict[str, Any]:
    """PyTorch's losses take their weights as tensors, which a config cannot spell."""
    import torch

    return {key: torch.tensor(value, dtype=torch.float32) for key, value in settings.items()}
