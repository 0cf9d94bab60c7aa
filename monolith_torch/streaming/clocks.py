"""How far event time has come, in partitions that may be busy, behind or idle."""

import math
import statistics
import time
from collections.abc import Sequence


class PartitionClock:
    def __init__(self, idle_timeout: float) -> None:
        self.is_at_end = False
        self.is_idle = False
        self._idle_timeout = idle_timeout
        self._newest = self._typical = -math.inf
        self._read_at = time.monotonic()
        self._at_end_since: float | None = None

    def saw(self, times: Sequence[float]) -> None:
        if times:
            # Event time cannot be ahead of the wall clock, whatever a device says.
            self._newest = min(max(self._newest, *times), time.time())
            self._typical = min(statistics.median_low(times), self._newest)
            self._read_at, self._at_end_since = time.monotonic(), None

    def checked(self, is_at_end: bool) -> None:
        """Hear whether the broker has just said that nothing is unread. Silence from it is not idleness."""
        now = time.monotonic()
        self.is_at_end = is_at_end
        self._at_end_since = (self._at_end_since or now) if is_at_end else None
        self.is_idle = self._at_end_since is not None and now - self._at_end_since >= self._idle_timeout

    @property
    def time(self) -> float:
        # Within a backlog, one record from the future must not speak for those behind it.
        return self._newest if self.is_at_end else self._typical

    @property
    def projected_time(self) -> float:
        """The time by now, if it has gone on passing since the last record."""
        return min(self._newest + time.monotonic() - self._read_at, time.time())


def event_times(pairs: Sequence[Sequence[PartitionClock]]) -> list[float]:
    """For each pair of partitions, the time that both have reached.

    An idle partition does not count. Where both are idle, time passes as on the wall, or as in the others.
    """
    clocks = [clock for pair in pairs for clock in pair]
    busy = [clock.time for clock in clocks if not clock.is_idle]
    others = min(busy) if busy else max((clock.projected_time for clock in clocks), default=-math.inf)
    return [
        max(others, *(clock.projected_time for clock in pair))
        if all(clock.is_idle for clock in pair)
        else min(clock.time for clock in pair if not clock.is_idle)
        for pair in pairs
    ]
