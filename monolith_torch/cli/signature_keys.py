"""Config keys that are a function's arguments, so that its signature alone declares names and defaults."""

import copy
import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

from omegaconf import MISSING

_Config = TypeVar("_Config", bound=type)


def with_keys_of(function: Callable[..., Any], *, but: Sequence[str] = ()) -> Callable[[_Config], _Config]:
    """Makes a class a dataclass with a key for each argument that it does not declare itself."""

    def decorate(config: _Config) -> _Config:
        own, types = inspect.get_annotations(config), {}
        for name, parameter in inspect.signature(function).parameters.items():
            if name not in own and name not in but:
                types[name], default = _key(parameter)
                setattr(config, name, dataclasses.field(default_factory=default))
        config.__annotations__ = types | own
        return dataclasses.dataclass(config)  # type: ignore[return-value]

    return decorate


def _key(parameter: inspect.Parameter) -> tuple[Any, Callable[[], Any]]:
    """The nearest type that a config can hold, and what makes the default."""
    annotation = parameter.annotation
    members = get_args(annotation) if get_origin(annotation) is UnionType else (annotation,)
    kinds = {get_origin(member) or member for member in members} - {NoneType, os.PathLike}
    default = MISSING if parameter.default is parameter.empty else parameter.default
    kind: Any
    if timedelta in kinds:
        kind = Any
    elif kinds == {Mapping}:
        kind, default = dict[str, Any], dict(default or {})
    elif kinds == {Sequence}:
        kind, default = list[str] if Sequence[str] in members else list[Any], default and list(default)
    else:
        (kind,) = kinds
    return kind | None if default is None else kind, lambda: copy.copy(default)
