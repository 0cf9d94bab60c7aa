"""The one event time of a join, across its partitions and its joiners, and the silences that hold it back.

No window closes before every partition has been read past it. So whichever partition an action has gone to,
it has met the check of its partitioner before its request could leave without it.
"""

import logging
import math
import time
from collections.abc import Mapping, Sequence

from monolith_torch.streaming.joiner.clocks import PartitionClock, TopicClock
from monolith_torch.streaming.joiner.partition_status import PartitionStatus
from monolith_torch.streaming.joiner.topics.context import JoinContext

logger = logging.getLogger(__name__)

_WARNING_SECONDS = 60


class EventTime:
    def __init__(self, context: JoinContext) -> None:
        self.held_seconds = 0.0
        self._context = context
        self._topics = [TopicClock(context.idle_timeout) for _ in context.inputs]
        self._watched_at = time.monotonic()
        self._warned_at = [-math.inf for _ in context.inputs]

    def update(
        self, own: Mapping[int, Sequence[PartitionClock]], others: Mapping[int, PartitionStatus]
    ) -> None:
        """Between them, `own` and `others` have every partition."""
        readings = {number: status.readings for number, status in others.items()}
        readings |= {number: tuple(clock.reading for clock in clocks) for number, clocks in own.items()}
        for side, topic in enumerate(self._topics):
            topic.update([readings[number][side] for number in range(self._context.partition_count)])

    def reached(self, clocks: Sequence[PartitionClock]) -> float:
        """The event time up to which a partition is complete in both topics."""

        def of(clock: PartitionClock, topic: TopicClock) -> float:
            if clock.is_idle and topic.silence >= self._context.max_silence:
                return time.time()
            return max(clock.reading.time, topic.time if clock.is_idle else 0.0)

        return min(map(of, clocks, self._topics))

    def warn_of_an_early_end(self, own: Sequence[Sequence[PartitionClock]]) -> None:
        """Warn if one topic ends long before the other, since `drain` assumes that both are complete."""
        ends = [max((clocks[side].newest for clocks in own), default=0.0) for side in (0, 1)]
        if max(ends) - min(ends) > self._context.spec.window:
            early = self._context.inputs[ends.index(min(ends))]
            logger.warning(
                "%s ends more than a window before the other topic, and drain=true treats it as complete",
                early,
            )

    def watch(self, own: Sequence[Sequence[PartitionClock]], waiting: int) -> None:
        """Count and log the silences of a topic that keep `waiting` records from being emitted."""
        context, now, is_held = self._context, time.monotonic(), False
        for side, topic in enumerate(self._topics):
            is_silent = max(context.idle_timeout, 1) <= topic.silence < context.max_silence
            if waiting and is_silent and all(clocks[side].is_idle for clocks in own):
                is_held = True
                if now - self._warned_at[side] > _WARNING_SECONDS:
                    self._warned_at[side] = now
                    logger.warning(
                        "%s has been silent for %.0f s, so time is held back and %d requests and actions "
                        "wait. If a silence means that nothing happened, set max_silence",
                        *(context.inputs[side], topic.silence, waiting),
                    )
        self.held_seconds += is_held * (now - self._watched_at)
        self._watched_at = now
