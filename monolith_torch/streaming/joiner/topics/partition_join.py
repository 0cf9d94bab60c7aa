"""The join of one partition of the features topic with the same partition of the actions topic."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from monolith_torch.data.kafka.sink import Sink
from monolith_torch.errors import InputError, TransientError
from monolith_torch.streaming.joiner.clocks import PartitionClock
from monolith_torch.streaming.joiner.partition_status import PartitionStatus
from monolith_torch.streaming.joiner.spec import JoinCounts
from monolith_torch.streaming.joiner.timer_map import TimerMap
from monolith_torch.streaming.joiner.topics.context import JoinContext
from monolith_torch.streaming.joiner.topics.time_order import TimeOrder
from monolith_torch.streaming.joiner.topics.transactions import TransactionalWriter
from monolith_torch.streaming.joiner.window import JoinOutput, JoinProgress, WindowJoin

# With nothing to send, a commit only shortens the next replay and reports to the other joiners.
_QUIET_COMMIT_SECONDS = 2


class PartitionJoin:
    """Adds its committed counts to `totals`. A failed commit is kept, and `reconnect` resolves it."""

    def __init__(
        self, context: JoinContext, number: int, consumer: Any, pending: TimerMap, totals: JoinCounts
    ) -> None:
        self.partitions = context.partitions(number)
        self._context = context
        self._totals = totals
        self._connect = lambda: TransactionalWriter(context, number, consumer)
        writer = self._connect()
        self._writer: TransactionalWriter | None = writer
        self._committed, self._committed_at = writer.found, time.monotonic()
        self.status = writer.found.status
        self.clocks = [
            PartitionClock(context.idle_timeout, context.grace, each) for each in self.status.readings
        ]
        self._quiet_seconds = min(max(context.idle_timeout / 4, 0.1), _QUIET_COMMIT_SECONDS)
        self._counts, self._committed_counts = JoinCounts(), JoinCounts()
        self._unsettled: tuple[JoinOutput, JoinProgress, JoinCounts] | None = None
        self.window = WindowJoin(context.spec, pending, self._counts, self._committed)
        self.window.sources = [topic.key(number) for topic in context.inputs]
        self.forget_waiting()

    def forget_waiting(self) -> None:
        """Drop the buffered messages, because the reader is seeking back to the window's offsets."""
        self.order = TimeOrder(self._context.spec.time_format)

    def due(self, polled: list[list[Any]], are_read: Sequence[bool]) -> list[list[Any]]:
        """For each input, the messages to add to the window now."""
        if not self._context.spec.is_early:
            return polled
        for side, messages in enumerate(polled):
            if messages:
                self.order.add(side, messages)
        return self.order.take(are_read, self.window.replays_until)

    @property
    def is_connected(self) -> bool:
        return self._writer is not None

    @property
    def is_ready(self) -> bool:
        """Whether windows may close, and be committed."""
        return self.is_connected and not self.window.is_replaying

    def note(self, reached: float, partitioners: tuple[str, ...]) -> None:
        """Bring `status` up to date, for the next commit."""
        readings, checked = tuple(clock.reading for clock in self.clocks), tuple(self.window.offsets)
        self.status = PartitionStatus(
            readings, checked, reached, partitioners if self.window.open_count else None
        )

    def commit(self, *, eagerly: bool = False) -> None:
        """Send what the join has put out, with its progress. With `eagerly`, even if nothing is new."""
        output, progress = self.window.take(), dataclasses.replace(self.window.progress(), status=self.status)
        is_due = time.monotonic() - self._committed_at > self._quiet_seconds
        is_new = progress != self._committed or self.status != self._committed.status
        if eagerly or output.examples or output.dead_letters or (is_due and is_new):
            self._unsettled = (output, progress, JoinCounts(**vars(self._counts)))
            self._settle()

    def reconnect(self) -> bool:
        """Go on after a failure with the state at hand. False if another owner has gone past it since."""
        assert self._unsettled
        self._writer = self._connect()
        if self._writer.found not in (self._committed, self._unsettled[1]):
            return False
        self._settle(is_committed=self._writer.found == self._unsettled[1])
        return True

    def close(self) -> None:
        self.window.pending.clear()
        self._disconnect()

    def _settle(self, is_committed: bool = False) -> None:
        assert self._writer and self._unsettled
        output, progress, counts = self._unsettled
        try:
            if not is_committed:
                if isinstance(sink := self._context.dead_letters, Sink) and output.dead_letters:
                    for letter in output.dead_letters:
                        sink.write(letter)
                    sink.flush()
                self._writer.commit(output, progress)
        except (InputError, TransientError):
            self._disconnect()
            raise
        for name, count in vars(counts).items():
            vars(self._totals)[name] += count - vars(self._committed_counts)[name]
        self._committed, self._committed_counts, self._committed_at = progress, counts, time.monotonic()
        self._unsettled = None

    def _disconnect(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None
