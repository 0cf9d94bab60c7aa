"""The interface of a task, and the register of its kinds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from monolith_torch.errors import InputError
from monolith_torch.features import Label

_KINDS: dict[str, type["Task"]] = {}


class Task(ABC):
    """One label's part of a model. A subclass that sets `kind` is what `Label(kind=...)` then means."""

    kind: ClassVar[str]
    default_metrics: Sequence[str] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "kind" in vars(cls):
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


def task_of(label: Label) -> Task:
    if label.kind not in _KINDS:
        raise InputError(
            f"label {label.name!r}: there is no task of the kind {label.kind!r}, only {', '.join(_KINDS)}. "
            "If it is a task of your own, import its class first or, for a run that you trust, say trust=true"
        )
    return _KINDS[label.kind](label)
