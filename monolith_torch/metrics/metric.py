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
_RESERVED = ("examples", "lag", "label", "slice", "segment", "run")  # other keys in results


@dataclass(frozen=True)
class Scored:
    """The examples that a metric is given: `n` examples that have one label, as NumPy arrays.

    There is at least one example, and none has a weight of 0. `len` gives `n`, and indexing selects examples.

    Args:
        outputs: The model's raw outputs, such as logits, as float64 `[n]` or, for a task with several
            outputs, `[n, width]`. For retrieval they are `[n, 2]`: each positive's rank, from 0, by the model
            and by popularity.
        predictions: What the task makes of the outputs, such as probabilities, as `[n]` or `[n, width]`.
        targets: 0 or 1, a number, or a class's index, as float64 `[n]`.
        weights: Each example's weight, including the correction for negative sampling, as float64 `[n]`.
        groups: Each example's group as int64 `[n]`, or None if the features have no `group`. For retrieval
            they identify the queries.
        items: For retrieval, each example's item as int64 `[n]`.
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
    """The base class of metrics. An instance accumulates one number for one label.

    A subclass sets `name`, by which it can then be chosen, and defines `update`, `merge` and `compute`. Each
    label, segment and worker gets its own copy, so an instance must be picklable.

    Attributes:
        name: Its key in results.
        higher_is_better: Whether a higher value is better, or None if neither direction is.
        kinds: The kinds of label that it applies to, such as `("binary",)`, or None for all.
        needs_groups: Whether it reads `Scored.groups`. It then sees only the examples that have a group.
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
        """Adds examples.

        Args:
            scored: The examples. They may be batched in any way, and a group may be spread over many calls.
        """

    @abstractmethod
    def merge(self, other: Self) -> None:
        """Adds the examples that another copy has seen, such as another worker's.

        Args:
            other: The other copy, which must not be changed.
        """

    @abstractmethod
    def compute(self) -> float | None:
        """Computes the metric over the examples so far. More may be added afterwards.

        Returns:
            The value, or None if it is undefined, as the AUC of a single class is.
        """

    def limit_memory(self, share: float) -> None:  # noqa: B027
        """Is called before any `update` if this copy is for one segment, so that it can keep less state.

        Args:
            share: The fraction of all examples that the segment has.
        """


class MeanMetric(Metric):
    """The base class of metrics that are the weighted mean of a value for each example.

    A subclass sets `name` and defines `values`. It may also override `finish`.
    """

    _weight: float = 0.0
    _total: Any = 0.0

    @abstractmethod
    def values(self, scored: Scored) -> np.ndarray:
        """Computes each example's value, before weighting.

        Args:
            scored: The examples.

        Returns:
            An array of shape `[n]`, or `[k, n]` to keep `k` means.
        """

    def finish(self, mean: Any) -> float | None:
        """Computes the metric from the weighted mean. By default, the mean is the metric.

        Args:
            mean: The mean of `values`, or an array of the `k` means.

        Returns:
            The value, or None if it is undefined.
        """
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
            f"a metric is a name, a subclass of mt.metrics.Metric or an instance of one, not {choice!r}"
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
