"""The one event time of a join, across its partitions and its joiners, and the silences that hold it back.

No window closes before every partition has been read past it. So whichever partition an action has gone to,
it has met the check of its partitioner before its request could leave without it.
"""

import logging
import math
import time
from collections.abc import Mapping, Sequence

from monolith_torch.streaming.joiner.clocks import PartitionClock, TopicClock
from monolith_torch.streaming.joiner.reports import Report
from monolith_torch.streaming.joiner.topics.plan import Plan

logger = logging.getLogger(__name__)

_WARNING_SECONDS = 60


class EventTime:
    def __init__(self, plan: Plan) -> None:
        self.held_seconds = 0.0
        self._plan = plan
        self._topics = [TopicClock(plan.idle_timeout) for _ in plan.inputs]
        self._watched_at = time.monotonic()
        self._warned_at = [-math.inf for _ in plan.inputs]

    def update(self, own: Mapping[int, Sequence[PartitionClock]], others: Mapping[int, Report]) -> None:
        """Between them, `own` and `others` have every partition."""
        readings = {number: report.readings for number, report in others.items()}
        readings |= {number: tuple(clock.reading for clock in clocks) for number, clocks in own.items()}
        for side, topic in enumerate(self._topics):
            topic.update([readings[number][side] for number in range(self._plan.partition_count)])

    def reached(self, clocks: Sequence[PartitionClock]) -> float:
        """The time up to which a partition of features and its twin of actions are both complete."""

        def of(clock: PartitionClock, topic: TopicClock) -> float:
            if clock.is_idle and topic.silence >= self._plan.max_silence:
                return time.time()
            return max(clock.reading.time, topic.time if clock.is_idle else 0.0)

        return min(map(of, clocks, self._topics))

    def warn_of_an_early_end(self, own: Sequence[Sequence[PartitionClock]]) -> None:
        """A drain takes both topics for complete, which one that ends long before the other may not be."""
        ends = [max((clocks[side].newest for clocks in own), default=0.0) for side in (0, 1)]
        if max(ends) - min(ends) > self._plan.rules.window:
            early = self._plan.inputs[ends.index(min(ends))]
            logger.warning("%s ends over a window before the other, and drain=true takes it as whole", early)

    def watch(self, own: Sequence[Sequence[PartitionClock]], waiting: int) -> None:
        """Count and tell the silences during which `waiting` records are held."""
        plan, now, is_held = self._plan, time.monotonic(), False
        for side, topic in enumerate(self._topics):
            is_silent = max(plan.idle_timeout, 1) <= topic.silence < plan.max_silence
            if waiting and is_silent and all(clocks[side].is_idle for clocks in own):
                is_held = True
                if now - self._warned_at[side] > _WARNING_SECONDS:
                    self._warned_at[side] = now
                    logger.warning(
                        "%s has been silent for %.0f s, so time is held back and %d requests and actions "
                        "wait. If a silence means that nothing happened, set max_silence",
                        *(plan.inputs[side], topic.silence, waiting),
                    )
        self.held_seconds += is_held * (now - self._watched_at)
        self._watched_at = now
