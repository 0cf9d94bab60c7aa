"""How far event time has come in a partition, and in a topic. Only records move it, never the wall clock."""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_MEDIAN_RECORDS = 15
_NEWEST_RECORDS = 3
_SKEW_SECONDS = 60
_MOST_AHEAD_IN_A_ROW = 1000
_MOST_SECONDS_TO_WAKE = 600


class ClockReading(NamedTuple):
    """A partition's event time, and when by the wall clock it last had a new record. 0 stands for none."""

    time: float = 0.0
    heard_at: float = 0.0


class PartitionClock:
    """Event time is the median of the latest records, so a wrong date is forgotten as others follow."""

    def __init__(self, idle_timeout: float, grace: float, start: ClockReading) -> None:
        self.is_at_end = False
        self._idle_timeout, self._pause = idle_timeout, min(grace, 1)
        self._typical, self._heard_at = start
        self.newest = start.time
        self._polls: deque[tuple[float, np.ndarray]] = deque()
        self._ahead = 0
        self._at_end_since = math.inf

    def saw(self, times: Sequence[float], written: Sequence[float], *, is_new: bool = True) -> None:
        """Add records: their event times, and their Kafka timestamps, or 0 where there are none."""
        if not times:
            return
        self._at_end_since = math.inf
        if is_new:
            self._heard_at = time.time()
        if not len(plausible := self._plausible_times(np.array(times), np.array(written))):
            return
        now, polls = time.monotonic(), self._polls
        polls.append((now, plausible))
        count = sum(len(poll) for _, poll in polls)
        while polls[0][0] < now - self._pause and count - len(polls[0][1]) >= _MEDIAN_RECORDS:
            count -= len(polls.popleft()[1])
        fresh = sum(len(poll) for read_at, poll in polls if read_at >= now - self._pause)
        latest = np.concatenate([poll for _, poll in polls])[-max(fresh, _MEDIAN_RECORDS) :]
        self._typical = float(np.quantile(latest, 0.5, method="lower"))
        self.newest = float(latest[-_NEWEST_RECORDS:].max())

    def checked(self, is_at_end: bool) -> None:
        """Record whether the broker has just reported no unread records. No answer counts as not idle."""
        self.is_at_end = is_at_end
        self._at_end_since = min(self._at_end_since, time.monotonic()) if is_at_end else math.inf

    @property
    def is_idle(self) -> bool:
        return time.monotonic() - self._at_end_since >= self._idle_timeout

    @property
    def reading(self) -> ClockReading:
        # While records flow, use the median, so that a few from the future do not advance the clock.
        has_paused = time.monotonic() - self._at_end_since >= self._pause
        return ClockReading(self.newest if has_paused else self._typical, self._heard_at)

    def _plausible_times(self, times: np.ndarray, written: np.ndarray) -> np.ndarray:
        """Drop event times that lie after their record was written, unless very many in a row do."""
        latest = np.minimum(np.where(written > 0, written, math.inf), time.time())
        sound = np.flatnonzero(times <= latest + _SKEW_SECONDS)
        self._ahead = len(times) - 1 - sound[-1] if len(sound) else self._ahead + len(times)
        capped = np.minimum(times, latest)
        return capped if self._ahead >= _MOST_AHEAD_IN_A_ROW else capped[sound]


@dataclass
class _Waking:
    """The end of a silence that began at `silent_from` by the wall clock."""

    silent_from: float
    patience: float
    began: float
    until: float = math.inf
    awake: int = 0


class TopicClock:
    """The time that an idle partition is given: the one which its topic had reached `idle_timeout` ago.

    After a silence of the whole topic, partitions wake one after another, each with its backlog. So that
    time then stands still until none has woken for as long as the silence lasted.
    """

    def __init__(self, idle_timeout: float) -> None:
        self.time = 0.0
        self._idle_timeout = idle_timeout
        self._heard_at = time.time()
        # (since when, the time that the topic has not been below), ascending in both.
        self._reached: deque[tuple[float, float]] = deque()
        self._wakings: list[_Waking] = []

    @property
    def silence(self) -> float:
        """The seconds since any partition had a record."""
        return time.time() - self._heard_at

    def update(self, readings: Sequence[ClockReading]) -> None:
        """`readings` are those of all the topic's partitions, whoever reads them."""
        now = time.monotonic()
        self._follow_waking(readings, now)
        since, newest, reached = now, max(reading.time for reading in readings), self._reached
        while reached and reached[-1][1] >= newest:
            since = reached.pop()[0]
        reached.append((since, newest))
        due = min([now - self._idle_timeout, *(waking.began for waking in self._wakings)])
        while len(reached) > 1 and reached[1][0] < due:
            reached.popleft()
        self.time = reached[0][1] if reached[0][0] < due else 0.0

    def _follow_waking(self, readings: Sequence[ClockReading], now: float) -> None:
        before = self._heard_at
        self._heard_at = max(reading.heard_at for reading in readings) or before
        if (gap := self._heard_at - before) > self._idle_timeout:
            self._wakings.append(_Waking(before, min(gap, _MOST_SECONDS_TO_WAKE), now))
        for waking in self._wakings:
            if (awake := sum(reading.heard_at > waking.silent_from for reading in readings)) != waking.awake:
                waking.awake, waking.until = awake, now + waking.patience
        self._wakings = [waking for waking in self._wakings if now < waking.until]
