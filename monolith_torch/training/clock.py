"""The trainer's event time, which decides when rows expire."""

import itertools
import logging
import math
import time
from collections.abc import Iterable

import numpy as np
from torch import nn

from monolith_torch.features import Features
from monolith_torch.features.batch import Batch
from monolith_torch.features.columns.times import refuse_dates_as_seconds
from monolith_torch.nn.model_tables import rows_in, set_clock

logger = logging.getLogger(__name__)

NO_TIME = -math.inf

_MEDIAN_RECORDS = 15
_SWEEPS_PER_LIFETIME = 16
_LEAPS_PER_LIFETIME = 4
_SHARE_TO_CONFIRM = 0.1
_MANY_EXAMPLES = 10_000
_YEAR = 365 * 86_400
_TICK = 0.01


class EventClock:
    """Event time is the median of the latest timestamps, so one wrong date cannot empty a table.

    A cluster of wrong dates cannot either, because a large jump forward (a leap) must be confirmed. That
    takes a tenth as many examples as came before it or, in a long run, as many as arrive in one
    `expire_after` lifetime. By then the idle rows would have expired anyway.
    """

    def __init__(self, model: nn.Module) -> None:
        self.now = NO_TIME
        self.stale: list[str] = []  # the tables that the last `set` made due for a sweep
        self._modules = nn.ModuleList(rows_in(model))
        self.lifetimes = {
            rows.keys[name]: config.expire_after
            for rows in rows_in(model)
            for name, config in rows.configs.items()
            if isinstance(config.expire_after, float)
        }
        self._recent = np.empty(0)
        # The latest confirmed time, the step to it, and the last two leaps.
        self._latest, self._step, self._leaps = NO_TIME, 0.0, [0.0, 0.0]
        # Examples: all, those of about the last lifetime, and those after an unconfirmed leap.
        self._seen = self._traffic = self._unconfirmed = 0.0
        # For each leap that was confirmed late: the stamp that rows got meanwhile, and the time after it.
        self._grace_periods: list[list[float]] = []

    def check(self, features: Features, batches: Iterable[Batch]) -> None:
        """Before expiry starts, reject timestamps that are dates such as 20240131. Reads the first batch."""
        if self.lifetimes and self.now == NO_TIME and not features.time_format:
            for batch in itertools.islice(batches, 1):
                if (times := batch.timestamps) is not None:
                    refuse_dates_as_seconds(times, f"the times in {features.timestamp!r}", "expire_after")

    def local_time(self, timestamps: np.ndarray | None) -> float:
        """The median timestamp of this worker's latest records."""
        if timestamps is None or not len(timestamps):
            return NO_TIME
        times = np.concatenate([self._recent, timestamps])[-max(len(timestamps), _MEDIAN_RECORDS) :]
        self._recent, middle = times[-_MEDIAN_RECORDS:], (len(times) - 1) // 2
        return float(np.partition(times, middle)[middle])

    def set(self, now: float, examples: int) -> None:
        """Move to the time that the workers agree on."""
        self.stale = []
        if self.lifetimes and now != NO_TIME:
            now = self._confirmed(now, examples)
        if now in (NO_TIME, self.now):
            return
        before, self.now = self.now, now
        set_clock(self._modules, now)
        ticks = {
            name: max(lifetime / _SWEEPS_PER_LIFETIME, 1e-3) for name, lifetime in self.lifetimes.items()
        }
        if before != NO_TIME:
            self.stale = [name for name, tick in ticks.items() if now // tick > before // tick]

    def sweep_time(self, table: str) -> float:
        """The time to expire by. Rows used while a leap was unconfirmed age from the end of that leap."""
        lifetime = self.lifetimes[table]
        limits = [
            stamp + lifetime - _TICK / 2 for stamp, to in self._grace_periods if self.now < to + lifetime
        ]
        return min([self.now, *limits])

    def state_dict(self) -> dict[str, list[float]]:
        return {
            "now": [] if self.now == NO_TIME else [self.now],
            "recent": self._recent.tolist(),
            "latest": [] if self._latest == NO_TIME else [self._latest],
            "steps": [self._step, *self._leaps],
            "examples": [self._seen, self._traffic, self._unconfirmed],
            "amnesties": [time for period in self._grace_periods for time in period],
        }

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self.now, self._recent = next(iter(state["now"]), NO_TIME), np.array(state["recent"], float)
        self._latest = next(iter(state.get("latest", ())), self.now)
        self._step, *self._leaps = state.get("steps", [0.0, 0.0, 0.0])
        self._seen, self._traffic, self._unconfirmed = state.get(
            "examples", [10.0 * _MANY_EXAMPLES, 0.0, 0.0]
        )
        self._grace_periods = np.reshape(state.get("amnesties", []), (-1, 2)).tolist()

    def _confirmed(self, now: float, examples: int) -> float:
        shortest, longest = min(self.lifetimes.values()), max(self.lifetimes.values())
        step = 0.0 if self._latest == NO_TIME else max(now - self._latest, 0.0)
        is_leap = step > shortest / _LEAPS_PER_LIFETIME
        # Where time always comes in such steps, as in a log of dates, one more is no surprise.
        if is_leap and step > 2 * max(min(self._leaps), self._step):
            needed = min(self._seen * _SHARE_TO_CONFIRM, max(self._traffic, _MANY_EXAMPLES))
            is_impossible = self._latest < time.time() + _YEAR < now
            if is_impossible or self._unconfirmed + examples < max(needed, _MEDIAN_RECORDS):
                if not self._unconfirmed and step > shortest:
                    logger.warning(
                        "Event time jumped by %.0f s: no row expires until more examples agree.", step
                    )
                self._unconfirmed += examples
                return self._latest + _TICK
        if is_leap:
            self._leaps = [self._leaps[1], step]
            self._grace_periods += [[self._latest + _TICK, now]] if self._unconfirmed else []
        self._grace_periods = [[stamp, to] for stamp, to in self._grace_periods if now < to + longest]
        self._traffic = self._traffic * math.exp(-step / longest) + self._unconfirmed + examples
        self._seen += self._unconfirmed + examples
        self._latest, self._step, self._unconfirmed = max(self._latest, now), step, 0.0
        return now
