"""The interface of a task, and the register of its kinds."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from monolith_torch.errors import InputError
from monolith_torch.features import Label
from monolith_torch.tasks.baselines import Baseline

_KINDS: dict[str, type["Task"]] = {}


class Task(ABC):
    """One label's part of a model. A subclass that sets `kind` is what `Label(kind=...)` then means."""

    kind: ClassVar[str]
    baseline: ClassVar[type[Baseline]] = Baseline  # where its outputs start, and in what units
    fits_mean: ClassVar[bool] = False  # whether its loss is least where it predicts the label's mean
    default_metrics: Sequence[str] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        own = vars(cls).keys()
        # What a parent has said of its own loss and outputs does not hold for others.
        if "loss" in own and "fits_mean" not in own:
            cls.fits_mean = False
        if own & {"predict", "width"} and "baseline" not in own:
            cls.baseline, cls.fits_mean = Baseline, False
        if "kind" in own:
            taken = _KINDS.get(cls.kind, cls)
            # The same name is the same class, from a notebook's cell or a script that is loaded again.
            is_built_in = taken is not cls and taken.__module__.startswith(f"{__package__}.")
            if taken.__qualname__ != cls.__qualname__ or is_built_in:
                raise InputError(f"the kind {cls.kind!r} is taken by {taken.__module__}.{taken.__qualname__}")
            _KINDS[cls.kind] = cls

    def __init__(self, label: Label) -> None:
        self.label, self.name = label, label.name

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @property
    def width(self) -> int:
        """How many columns of the model's output are this task's."""
        return 1

    @abstractmethod
    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """[n, width] and [n] give [n]. The rows are those that have the label."""

    @abstractmethod
    def predict(self, outputs: torch.Tensor) -> torch.Tensor:
        """[n, width] gives [n] or [n, width]."""

    def loss_arguments(
        self, outputs: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """As PyTorch's losses take them: one column as [n], and classes as int64."""
        return outputs.squeeze(1), targets if self.label.classes is None else targets.long()

    def after_sampling(self, outputs: torch.Tensor, negative_rates: torch.Tensor) -> torch.Tensor | None:
        """The outputs for data whose negatives were sampled, or None to weight the examples instead."""
        return None


def own_modules(labels: Iterable[Label]) -> dict[str, str]:
    """The module that defines each kind of the user's own, for a run to store."""
    modules = {label.kind: _KINDS[label.kind].__module__ for label in labels if label.kind in _KINDS}
    return {kind: module for kind, module in modules.items() if not module.startswith(f"{__package__}.")}


def import_kinds(modules: Mapping[str, str]) -> None:
    """This runs code that a stored run names, so the run must be trusted."""
    for kind, module in modules.items():
        try:
            if kind not in _KINDS:
                importlib.import_module(module)
        except ImportError as error:
            raise InputError(f"the task of the kind {kind!r} cannot be imported: {error}") from error


def task_of(label: Label) -> Task:
    if label.kind not in _KINDS:
        raise InputError(
            f"label {label.name!r}: there is no task of the kind {label.kind!r}, only {', '.join(_KINDS)}. "
            "If it is a task of your own, import its class first or, for a run that you trust, say trust=true"
        )
    return _KINDS[label.kind](label)
