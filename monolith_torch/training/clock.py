"""Event time as the trainer tells it, and the sweeps that it sets off."""

import logging
import math

import numpy as np
from torch import nn

from monolith_torch.nn.model_tables import rows_in, set_clock

logger = logging.getLogger(__name__)

NO_TIME = -math.inf

_LEAST_WITNESSES = 15
_SWEEPS_PER_LIFETIME = 16
_YEAR_1980 = 315_532_800


class EventClock:
    """The time is the median of the latest records, so that a wrongly dated one cannot empty a table."""

    def __init__(self, model: nn.Module) -> None:
        self.now = NO_TIME
        self._modules = nn.ModuleList(rows_in(model))
        self.lifetimes = {
            rows.keys[name]: config.expire_after
            for rows in rows_in(model)
            for name, config in rows.configs.items()
            if isinstance(config.expire_after, float)
        }
        self._recent = np.empty(0)

    def witness(self, timestamps: np.ndarray | None) -> float:
        """The time by this worker's records."""
        if timestamps is None or not len(timestamps):
            return NO_TIME
        times = np.concatenate([self._recent, timestamps])[-max(len(timestamps), _LEAST_WITNESSES) :]
        self._recent, middle = times[-_LEAST_WITNESSES:], (len(times) - 1) // 2
        return float(np.partition(times, middle)[middle])

    def set(self, now: float) -> list[str]:
        """Move to the time that the workers agree on. Returns the tables that are due for a sweep."""
        if now in (NO_TIME, self.now):
            return []
        before, self.now = self.now, now
        if before == NO_TIME and self.lifetimes and now < _YEAR_1980:
            logger.warning(
                "expire_after takes the timestamp %s as unix seconds, before 1980. If it is a spreadsheet's "
                "day number or a date such as 20240131, write it as 2024-01-31.",
                now,
            )
        set_clock(self._modules, now)
        ticks = {
            name: max(lifetime / _SWEEPS_PER_LIFETIME, 1e-3) for name, lifetime in self.lifetimes.items()
        }
        return [name for name, tick in ticks.items() if before != NO_TIME and now // tick > before // tick]

    def state_dict(self) -> dict[str, list[float]]:
        return {"now": [] if self.now == NO_TIME else [self.now], "recent": self._recent.tolist()}

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self.now, self._recent = next(iter(state["now"]), NO_TIME), np.array(state["recent"], float)
