"""Running contestants in turn, and what comes of it."""

import pkgutil
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

OURS = "ours"


@dataclass(frozen=True)
class Result:
    """The seconds that each round took us and the peer, for `amount` of `unit` (or for one go without)."""

    work: str
    against: str
    target: float | None
    ours: list[float]
    theirs: list[float]
    amount: float | None = None
    unit: str = "ids"
    goal: str | None = None  # the target in words, where a ratio says it badly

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


def call_by_name(function: str, *arguments: Any) -> Any:
    """For a new process: its parent need not import what the function does."""
    return pkgutil.resolve_name(function)(*arguments)
