"""The oldest offset of a partition that a new owner would have to read again."""

from bisect import bisect_right
from dataclasses import dataclass


@dataclass(slots=True)
class _OffsetRange:
    offset: int
    first_time: float
    last_time: float


class OffsetRetention:
    """Ranges of offsets, each needed until the watermark has passed its `last_time`.

    Rereading more than is needed does no harm, so one range covers `resolution` seconds of events.
    """

    def __init__(self, resolution: float) -> None:
        self._resolution = resolution
        self._ranges: list[_OffsetRange] = []

    def add(self, offset: int, time: float) -> None:
        """Hold the records from `offset` on, whose latest time is `time`."""
        if self._ranges and time <= self._ranges[-1].first_time + self._resolution:
            self.extend(offset, time)
        else:
            self._ranges.append(_OffsetRange(offset, time, time))

    def extend(self, offset: int, time: float) -> None:
        """Hold a record until `time` at least, unless it has been released."""
        if place := bisect_right(self._ranges, offset, key=lambda run: run.offset):
            run = self._ranges[place - 1]
            run.last_time = max(run.last_time, time)

    def release(self, watermark: float) -> int | None:
        """The oldest offset that is still held, if any is."""
        held = (place for place, run in enumerate(self._ranges) if run.last_time >= watermark)
        del self._ranges[: next(held, len(self._ranges))]
        return self._ranges[0].offset if self._ranges else None
