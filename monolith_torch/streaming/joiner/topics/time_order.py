"""Merging a partition's requests and actions in time order, for `emit=early`.

A joiner that is catching up reads one topic faster than the other. Without this, a model would get a long run
of negatives, and then another of positives.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from monolith_torch.streaming.events import read_events

_MOST_WAITING = 20_000


class TimeOrder:
    """Each input keeps the order of its offsets."""

    def __init__(self, time_format: str | None) -> None:
        self._time_format = time_format
        self.waiting: list[list[Any]] = [[], []]
        self._times, self._reached = [np.empty(0), np.empty(0)], [-math.inf, -math.inf]

    def is_full(self, side: int) -> bool:
        return len(self.waiting[side]) >= _MOST_WAITING

    def add(self, side: int, messages: Sequence[Any]) -> None:
        _, times, faults = read_events([each.value for each in messages], "timestamp", self._time_format)
        for row in faults:
            times[row] = math.nan
        # No record waits longer than one behind it, so a wrong date holds nothing up.
        times_ahead = np.fmin.accumulate(np.concatenate([self._times[side], times])[::-1])[::-1]
        self._reached[side] = np.fmax.reduce(
            times_ahead, initial=-math.inf if len(faults) < len(times) else self._reached[side]
        )
        self._times[side] = np.nan_to_num(times_ahead, nan=self._reached[side], neginf=-math.inf)
        self.waiting[side] += messages

    def take(self, are_read: Sequence[bool], before: Sequence[int] | None) -> list[list[Any]]:
        """Release the messages up to the other input's time, or all if that input is fully read.

        With `before`, release just the messages below those offsets.
        """
        taken = []
        for side, waiting in enumerate(self.waiting):
            if before is not None:
                count = sum(message.offset < before[side] for message in waiting)
            else:
                until = math.inf if are_read[1 - side] else self._reached[1 - side]
                count = int(self._times[side].searchsorted(until, side="right"))
            taken.append(waiting[:count])
            self.waiting[side], self._times[side] = waiting[count:], self._times[side][count:]
        return taken
