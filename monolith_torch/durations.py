"""Parsing durations such as "90s" or "1h30m"."""

import math
from datetime import timedelta

import pytimeparse2

from monolith_torch.errors import InputError

Duration = float | str | timedelta


def to_seconds(duration: Duration, setting: str) -> float:
    """Read a number of seconds, a `timedelta`, or text such as "90s", "1h30m" or "30d".

    >>> to_seconds("1h30m", "window")
    5400.0
    """
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    else:
        seconds = pytimeparse2.parse(duration) if isinstance(duration, str) else duration
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise InputError(f"{setting}={duration!r} is not a length of time such as 90s, 1h30m or 30d")
    return float(seconds)
