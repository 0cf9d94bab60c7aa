"""One partition of the features topic joined with its twin of actions."""

import dataclasses
import time
from typing import Any

from monolith_torch.data.kafka.sink import Sink
from monolith_torch.errors import InputError, TransientError
from monolith_torch.streaming.joiner.clocks import PartitionClock
from monolith_torch.streaming.joiner.reports import Report
from monolith_torch.streaming.joiner.rules import JoinCounts
from monolith_torch.streaming.joiner.timer_map import Waiting
from monolith_torch.streaming.joiner.topics.plan import Plan
from monolith_torch.streaming.joiner.topics.transactions import Transactor
from monolith_torch.streaming.joiner.window import Output, Progress, WindowJoin

# With nothing to send, a commit only shortens the next replay and reports to the other joiners.
_QUIET_COMMIT_SECONDS = 2


class Lane:
    """What it commits is added to `totals`. A failed commit is kept, and `reconnect` settles it."""

    def __init__(self, plan: Plan, number: int, consumer: Any, waiting: Waiting, totals: JoinCounts) -> None:
        self.partitions = plan.partitions(number)
        self._plan = plan
        self._totals = totals
        self._connect = lambda: Transactor(plan, number, consumer)
        transactor = self._connect()
        self._transactor: Transactor | None = transactor
        self._committed, self._committed_at = transactor.found, time.monotonic()
        self.report = transactor.found.report
        self.clocks = [PartitionClock(plan.idle_timeout, plan.grace, each) for each in self.report.readings]
        self._quiet_seconds = min(max(plan.idle_timeout / 4, 0.1), _QUIET_COMMIT_SECONDS)
        self._counts, self._committed_counts = JoinCounts(), JoinCounts()
        self._unsettled: tuple[Output, Progress, JoinCounts] | None = None
        self.join = WindowJoin(plan.rules, waiting, self._counts, self._committed)
        self.join.sources = [topic.key(number) for topic in plan.inputs]

    @property
    def is_connected(self) -> bool:
        return self._transactor is not None

    @property
    def is_ready(self) -> bool:
        """Whether windows may close, and be committed."""
        return self.is_connected and not self.join.is_replaying

    def note(self, reached: float, partitioners: tuple[str, ...]) -> None:
        """Bring `report` up to date, for the next commit."""
        readings, checked = tuple(clock.reading for clock in self.clocks), tuple(self.join.offsets)
        self.report = Report(readings, checked, reached, partitioners if self.join.open_count else None)

    def commit(self, *, eagerly: bool = False) -> None:
        """Send what the join has put out, with its progress. With `eagerly`, even if nothing is new."""
        output, progress = self.join.take(), dataclasses.replace(self.join.progress(), report=self.report)
        is_due = time.monotonic() - self._committed_at > self._quiet_seconds
        is_new = progress != self._committed or self.report != self._committed.report
        if eagerly or output.examples or output.dead_letters or (is_due and is_new):
            self._unsettled = (output, progress, JoinCounts(**vars(self._counts)))
            self._settle()

    def reconnect(self) -> bool:
        """Go on after a failure with the state at hand. False if another owner has gone past it since."""
        assert self._unsettled
        self._transactor = self._connect()
        if self._transactor.found not in (self._committed, self._unsettled[1]):
            return False
        self._settle(is_committed=self._transactor.found == self._unsettled[1])
        return True

    def close(self) -> None:
        self.join.waiting.clear()
        self._disconnect()

    def _settle(self, is_committed: bool = False) -> None:
        assert self._transactor and self._unsettled
        output, progress, counts = self._unsettled
        try:
            if not is_committed:
                if isinstance(sink := self._plan.dead_letters, Sink) and output.dead_letters:
                    for letter in output.dead_letters:
                        sink.write(letter)
                    sink.flush()
                self._transactor.commit(output, progress)
        except (InputError, TransientError):
            self._disconnect()
            raise
        for name, count in vars(counts).items():
            vars(self._totals)[name] += count - vars(self._committed_counts)[name]
        self._committed, self._committed_counts, self._committed_at = progress, counts, time.monotonic()
        self._unsettled = None

    def _disconnect(self) -> None:
        if self._transactor:
            self._transactor.close()
        self._transactor = None
