"""The interface of a task, and the registry of task kinds."""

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
    """Defines the outputs, the loss and the prediction for one label.

    A subclass that sets `kind` is registered under that name, and `Label(kind=...)` selects it. It must
    define `loss` and `predict`.

    Args:
        label: The label that this task trains.

    Attributes:
        kind: The name under which the class is registered. Defining a second class with the same kind raises
            `InputError`.
        default_metrics: The names of the metrics that are always reported for this task.
        label: The `Label`.
        name: The label's name.
    """

    kind: ClassVar[str]
    baseline: ClassVar[type[Baseline]] = Baseline  # where its outputs start, and in what units
    fits_mean: ClassVar[bool] = False  # whether its loss is least where it predicts the label's mean
    default_metrics: Sequence[str] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        own = vars(cls).keys()
        # A parent's baseline and `fits_mean` do not hold for another loss or other outputs.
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
        """The number of columns that this task has in the model's output."""
        return 1

    @abstractmethod
    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Computes the loss of each example, before any weighting.

        Args:
            outputs: The model's outputs for the examples that have this label, as `[n, width]`.
            targets: Their targets, as floats of shape `[n]`. A class is given as its index.

        Returns:
            The losses, as `[n]`.
        """

    @abstractmethod
    def predict(self, outputs: torch.Tensor) -> torch.Tensor:
        """Converts the model's outputs to predictions.

        Args:
            outputs: This task's columns of the output, as `[n, width]`.

        Returns:
            The predictions, as `[n]` or `[n, width]`.
        """

    def loss_arguments(
        self, outputs: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the arguments of a custom loss: a single output as `[n]`, and classes as int64."""
        return outputs.squeeze(1), targets if self.label.classes is None else targets.long()

    def after_sampling(self, outputs: torch.Tensor, negative_rates: torch.Tensor) -> torch.Tensor | None:
        """Returns the outputs corrected for negative sampling, or None to weight the examples instead."""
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
            "If it is a task of your own, import its class first or, for a run that you trust, set trust=true"
        )
    return _KINDS[label.kind](label)
