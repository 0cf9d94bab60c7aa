"""From a section of a config to a function's arguments."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from monolith_torch.errors import InputError


def given(section: Any, *, but: tuple[str, ...] = ()) -> dict[str, Any]:
    """The keys of a dataclass that have a value. The rest are left to the defaults of what receives them."""
    values = {field.name: getattr(section, field.name) for field in dataclasses.fields(section)}
    return {key: value for key, value in values.items() if value is not None and key not in but}


def checked(function: Callable[..., Any], settings: Mapping[str, Any], section: str, choice: str) -> Any:
    """`settings`, once it is sure that `function` takes them all."""
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in sorted(settings.keys() - parameters.keys()):
            raise InputError(f"{section}.{key} is not a setting of {choice}")
    return settings
