"""Running contestants in turn, and their results."""

import pkgutil
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

OURS = "ours"


@dataclass(frozen=True)
class Result:
    """The seconds that each round took us, and the peer `against` if there is one.

    With an `amount` of `unit` for each round, the result is shown as a rate, and otherwise as a time.
    """

    work: str
    ours: list[float]
    against: str | None = None
    theirs: list[float] = field(default_factory=list)
    amount: float | None = None
    unit: str = "ids"

    @property
    def ratios(self) -> np.ndarray:
        """Our speed over the peer's, round by round."""
        return np.divide(self.theirs, self.ours)


def seconds_of(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def in_turn(
    contestants: Mapping[str, Callable[[Any], float]], rounds: Iterable[Any]
) -> dict[str, list[float]]:
    """Give every round's input to each contestant, which returns its seconds. The first round warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for number, given in enumerate(rounds):
        for name in list(contestants)[:: -1 if number % 2 else 1]:
            seconds[name].append(contestants[name](given))
    return {name: own[1:] for name, own in seconds.items()}


def alone(contestant: Callable[[Any], float], rounds: Iterable[Any]) -> list[float]:
    """As `in_turn`, for a benchmark without a peer."""
    return in_turn({OURS: contestant}, rounds)[OURS]


def call_by_name(function: str, *arguments: Any) -> Any:
    """For a new process: its parent need not import what the function does."""
    return pkgutil.resolve_name(function)(*arguments)
