"""How often something is done: by a number of steps, or by the wall clock."""

import time

from monolith_torch.durations import Duration, to_seconds
from monolith_torch.errors import InputError

Every = int | Duration | None


class Interval:
    """An integer is a number of steps, any other duration is wall-clock time, and None means never."""

    def __init__(self, every: Every, setting: str) -> None:
        self._steps = every if isinstance(every, int) else None
        self._seconds = None if every is None or isinstance(every, int) else to_seconds(every, setting)
        if self._steps is not None and self._steps < 1:
            raise InputError(f"{setting}={every} must be a number of steps, or a time such as 30s")
        self.restart(0)

    def is_due(self, step: int) -> bool:
        if self._steps is not None:
            return step - self._step >= self._steps
        return self._seconds is not None and time.monotonic() - self._time >= self._seconds

    def restart(self, step: int) -> None:
        self._step, self._time = step, time.monotonic()
