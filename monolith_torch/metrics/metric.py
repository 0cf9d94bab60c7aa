"""What a metric is, what it sees, and how one is found by its name."""

import copy
import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from monolith_torch.errors import InputError

_NAMED: dict[str, type["Metric"]] = {}
_RESERVED = ("examples", "lag", "label", "slice", "segment", "run")  # they stand beside figures in results


@dataclass(frozen=True)
class Scored:
    """The n examples that have one label, as NumPy arrays. There is at least one, and none of weight 0.

    outputs       [n], or [n, width] for a task of several columns: the model's own, such as logits
    predictions   what the task makes of them, such as probabilities
    targets       [n]: 0 or 1, a number, or a class's index
    weights       [n]: the example's weight times that of negative sampling
    groups        [n] of int64, or None if the features have no `group`
    items         [n] of int64, for retrieval. Its `outputs` are then ranks, and its `groups` queries
    """

    outputs: np.ndarray
    predictions: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None
    items: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: np.ndarray | slice) -> "Scored":
        return Scored(**{name: None if each is None else each[rows] for name, each in vars(self).items()})  # type: ignore[arg-type]


class Metric(ABC):
    """One figure of one label. Each label, segment and worker gets a copy, so it must be able to be pickled.

    name               its key in results
    higher_is_better   None if neither way is
    kinds              the kinds of label that it works with; None for any
    needs_groups       whether it reads `Scored.groups`, and so sees only the examples that have one
    """

    name: str
    higher_is_better: bool | None = None
    kinds: Collection[str] | None = None
    needs_groups: bool = False

    def __init_subclass__(cls) -> None:
        name = vars(cls).get("name")
        if isinstance(name, str) and not (name in _NAMED and _NAMED[name].__module__.startswith(__package__)):
            _NAMED[name] = cls

    @abstractmethod
    def update(self, scored: Scored) -> None:
        """Take in more examples. They come in any cut, and a group may be spread over many calls."""

    @abstractmethod
    def merge(self, other: Self) -> None:
        """Take in the examples of another copy, which stays as it is."""

    @abstractmethod
    def compute(self) -> float | None:
        """The figure so far, or None if there is none. More examples may follow."""

    def limit_memory(self, share: float) -> None:  # noqa: B027
        """Hear, before any example, that this copy is of a segment that has `share` of them all."""


class MeanMetric(Metric):
    """The weighted mean of a value that each example has. A subclass gives `values`, and perhaps `finish`."""

    _weight: float = 0.0
    _total: Any = 0.0

    @abstractmethod
    def values(self, scored: Scored) -> np.ndarray:
        """[n], or [k, n] for k means."""

    def finish(self, mean: Any) -> float | None:
        """The figure, from the mean or the k means."""
        return mean

    def update(self, scored: Scored) -> None:
        self._weight += scored.weights.sum()
        self._total = self._total + (self.values(scored) * scored.weights).sum(axis=-1)

    def merge(self, other: Self) -> None:
        self._weight += other._weight
        self._total = self._total + other._total

    def compute(self) -> float | None:
        return self.finish(self._total / self._weight) if self._weight else None


MetricChoice = str | Metric | type[Metric] | Mapping[str, Any]


def to_metric(choice: MetricChoice) -> Metric:
    """A new metric from a name, an instance, a class, its import path, or a `_target_` with arguments."""
    arguments = dict(choice) if isinstance(choice, Mapping) else {}
    found: Any = arguments.pop("_target_", choice)
    if isinstance(found, str):
        if at := re.fullmatch(r"(\w+)@(\d+)", found):
            found, arguments = at[1], arguments | {"k": int(at[2])}
        found = _NAMED.get(found) or _imported(found)
    if isinstance(found, type) and issubclass(found, Metric):
        try:
            found = found(**arguments)
        except TypeError as error:
            raise InputError(f"the metric {found.__name__} cannot be made: {error}") from error
    if not isinstance(found, Metric):
        raise InputError(
            f"a metric is a name, a subclass of mt.metrics.Metric or one of its kind, not {choice!r}"
        )
    name = getattr(found, "name", None)
    if not (isinstance(name, str) and name) or name in _RESERVED or name.startswith("frozen_"):
        raise InputError(f"the metric {type(found).__name__} needs a `name` of its own, not {name!r}")
    return copy.deepcopy(found)


def _imported(path: str) -> Any:
    if "." not in path:
        known = sorted(name for name in _NAMED if not name.startswith("_"))
        raise InputError(f"there is no metric {path!r}; there are {', '.join(known)}")
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"the metric {path} cannot be imported: {error}") from error
