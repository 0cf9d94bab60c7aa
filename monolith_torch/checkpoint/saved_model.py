"""Saving and loading a model apart from its tables: how to build it, and its dense weights."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import nn

from monolith_torch import models
from monolith_torch.checkpoint import tensor_file
from monolith_torch.errors import InputError, first_line
from monolith_torch.features import Features, subclasses
from monolith_torch.nn.model_tables import without_rows
from monolith_torch.table.names import uncompiled
from monolith_torch.tasks.task import import_kinds, own_modules

ModelOrFactory = nn.Module | Callable[..., nn.Module]

_BUILT_IN = {f"{models.__name__}.{name}": getattr(models, name) for name in models.__all__}


@dataclass(frozen=True)
class ModelSpec:
    """How to build a model: `target(features, **arguments)`.

    `arguments` is None if they are unknown or cannot be stored as JSON.
    """

    target: str
    arguments: Mapping[str, Any] | None
    features: Features

    @classmethod
    def of(cls, model: nn.Module, features: Features) -> "ModelSpec":
        model = original(model)
        if isinstance(recipe := getattr(model, "_recipe", None), ModelSpec):
            return cls(recipe.target, recipe.arguments, features)
        kind = type(model)
        names = [name for name, built_in in _BUILT_IN.items() if built_in is kind]
        arguments = _as_plain(model.arguments) if isinstance(model, models.Model) else None
        return cls(next(iter(names), f"{kind.__module__}.{kind.__qualname__}"), arguments, features)

    @classmethod
    def from_bytes(cls, content: bytes, *, trust: bool = False, to_run: bool = True) -> "ModelSpec":
        """With `trust`, the classes of the user's own feature specs and tasks are imported."""
        stored = tensor_file.from_bytes(content)
        if not to_run:
            subclasses.drop_classes(stored["features"])
        elif trust:
            subclasses.import_classes(stored["features"])
            import_kinds(stored.get("tasks", {}))
        arrays = {name: tensor.numpy() for name, tensor in stored["arrays"].items()}
        return cls(stored["_target_"], stored["arguments"], Features.from_json(stored["features"], arrays))

    def to_bytes(self) -> bytes:
        subclasses.check_storable(self.features.to_json())
        arrays = {name: torch.tensor(array) for name, array in self.features.arrays().items()}
        parts = {"arguments": self.arguments, "features": self.features.to_json(), "arrays": arrays}
        if modules := own_modules(self.features.label_specs):
            parts["tasks"] = modules
        return tensor_file.to_bytes({"_target_": self.target, **parts})

    def build(self, model: ModelOrFactory | None = None, *, trust: bool = False) -> nn.Module:
        """A model with no weights yet. `model`, an instance or a class, stands in for the stored target."""
        if isinstance(model, nn.Module):
            return model
        if model is not None:
            return model(self.features, **(self.arguments or {}))
        if self.arguments is None:
            raise InputError(
                f"the run's model is a {self.target}, and its arguments are not stored: build one as it was "
                "built for training, and pass it as model="
            )
        if self.target in _BUILT_IN:
            return _BUILT_IN[self.target](self.features, **self.arguments)
        if not trust:
            raise InputError(
                f"the run's model is {self.target}, and building it runs that code: set trust=true if you "
                "trust this run, or pass the class as model="
            )
        return self._instantiate()

    def _instantiate(self) -> nn.Module:
        from hydra.errors import InstantiationException
        from hydra.utils import instantiate

        try:
            factory = instantiate(
                {"_target_": self.target, **(self.arguments or {})}, _partial_=True, _convert_="all"
            )
        except InstantiationException as error:
            cause = first_line(error.__cause__ or error)
            raise InputError(f"the model {self.target} cannot be imported: {cause}") from error
        model = factory(self.features)
        if not isinstance(model, nn.Module):
            raise InputError(f"{self.target} must give a torch.nn.Module, not a {type(model).__name__}")
        object.__setattr__(model, "_recipe", self)
        return model


def original(model: nn.Module) -> nn.Module:
    """The model within `torch.compile`'s wrapper."""
    return getattr(model, "_orig_mod", model)


def dense_to_bytes(model: nn.Module) -> bytes:
    with without_rows(model):
        return tensor_file.to_bytes({uncompiled(name): value for name, value in model.state_dict().items()})


def load_dense(model: nn.Module, content: bytes) -> None:
    try:
        with without_rows(model):
            own = {uncompiled(name): name for name in original(model).state_dict()}
            stored = tensor_file.from_bytes(content)
            named = {own.get(uncompiled(name), name): value for name, value in stored.items()}
            original(model).load_state_dict(named)
    except RuntimeError as error:
        raise InputError(
            f"the saved weights belong to another model: {' '.join(str(error).split())}"
        ) from None


def _as_plain(arguments: Mapping[str, Any] | None) -> dict[str, Any] | None:
    def plain(value: Any) -> Any:
        if isinstance(value, timedelta):
            return value.total_seconds()
        if isinstance(value, np.generic):
            return value.item()
        raise TypeError

    try:
        return json.loads(json.dumps(arguments, default=plain))
    except TypeError:
        return None
