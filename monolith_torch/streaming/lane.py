"""One partition of the features topic joined with its twin of actions, in transactions of its own.

A lane's transactional id names its partition and not its joiner. So opening a lane fences the previous owner
and aborts what that one left open, at once and whatever it believes about the group.
"""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from monolith_torch.data.kafka_client import (
    CONNECT_SECONDS,
    Options,
    connect_producer,
    explained,
    fetch_offsets,
    within,
)
from monolith_torch.data.kafka_sink import Sink
from monolith_torch.data.kafka_topic import Topic
from monolith_torch.errors import InputError
from monolith_torch.extras import needs_extra
from monolith_torch.streaming.clocks import PartitionClock
from monolith_torch.streaming.rules import JoinCounts, Rules
from monolith_torch.streaming.waiting import Waiting
from monolith_torch.streaming.window import Output, Progress, WindowJoin

with needs_extra("kafka"):
    from kafka.errors import KafkaError
    from kafka.structs import OffsetAndMetadata, TopicPartition

_FORMAT = 1
_COMMIT_SECONDS = 20
# With nothing to send, a commit only shortens the next replay.
_QUIET_COMMIT_INTERVAL = 2


@dataclass(frozen=True)
class Plan:
    """What all the lanes of a joiner have in common. `inputs` are the features and the actions."""

    inputs: tuple[Topic, Topic]
    output: Topic
    # A topic on the same brokers is written within the transaction, and a sink just before it.
    dead_letters: Topic | Sink | None
    group: str
    options: Options
    rules: Rules
    grace: float
    idle_timeout: float


class Lane:
    def __init__(self, plan: Plan, number: int, consumer: Any, waiting: Waiting, totals: JoinCounts) -> None:
        self.partitions = [TopicPartition(topic.name, number) for topic in plan.inputs]
        self.clocks = [PartitionClock(plan.idle_timeout) for _ in plan.inputs]
        self._plan = plan
        self._totals = totals
        self._producer = connect_producer(
            plan.output, plan.options, transactional_id=f"{plan.group}-{number}"
        )
        try:
            with explained(plan.output):
                within(CONNECT_SECONDS, self._producer.init_transactions)
                self._committed = self._fetch_progress(consumer)
        except BaseException:
            self._close_producer()
            raise
        self._committed_at = time.monotonic()
        self._counts = JoinCounts()
        self._counts_committed = JoinCounts()
        self.join = WindowJoin(plan.rules, waiting, self._counts, self._committed)
        self.join.sources = [topic.key(number) for topic in plan.inputs]

    def commit(self, *, eagerly: bool = False) -> None:
        """Send what the join has put out, with its progress. After a failure the lane is of no more use."""
        if self.join.is_replaying:
            return
        output, progress = self.join.take(), self.join.progress()
        is_due = eagerly or time.monotonic() - self._committed_at > _QUIET_COMMIT_INTERVAL
        if not (output.examples or output.dead_letters or (is_due and progress != self._committed)):
            return
        if isinstance(sink := self._plan.dead_letters, Sink) and output.dead_letters:
            for letter in output.dead_letters:
                sink.write(letter)
            sink.flush()
        with explained(self._plan.output):
            within(_COMMIT_SECONDS, lambda: self._transact(output, progress))
        self._committed, self._committed_at = progress, time.monotonic()
        for name, count in vars(self._counts).items():
            vars(self._totals)[name] += count - vars(self._counts_committed)[name]
        self._counts_committed = JoinCounts(**vars(self._counts))

    def close(self) -> None:
        self.join.waiting.clear()
        self._close_producer()

    def _close_producer(self) -> None:
        with suppress(KafkaError):
            self._producer.close(timeout=0.1)

    def _transact(self, output: Output, progress: Progress) -> None:
        producer, plan = self._producer, self._plan
        producer.begin_transaction()
        sent = [producer.send(plan.output.name, example, id.encode()) for id, example in output.examples]
        if isinstance(plan.dead_letters, Topic):
            sent += [producer.send(plan.dead_letters.name, letter) for letter in output.dead_letters]
        producer.flush()
        # The commit itself does not always fail when a send has.
        for future in sent:
            future.get()
        producer.send_offsets_to_transaction(
            dict(zip(self.partitions, _to_offsets(progress), strict=True)), plan.group
        )
        producer.commit_transaction()

    def _fetch_progress(self, consumer: Any) -> Progress:
        beginnings = fetch_offsets(consumer.beginning_offsets, self.partitions, CONNECT_SECONDS)
        offsets = [
            consumer.committed(partition, metadata=True, timeout_ms=1000 * CONNECT_SECONDS)
            or OffsetAndMetadata(beginnings[partition])
            for partition in self.partitions
        ]
        return _from_offsets(offsets, self._plan.group)


def _to_offsets(progress: Progress) -> list[OffsetAndMetadata]:
    return [
        OffsetAndMetadata(
            needed, json.dumps({"format": _FORMAT, "read": read, "watermark": progress.watermark})
        )
        for needed, read in zip(progress.needed, progress.read, strict=True)
    ]


def _from_offsets(offsets: Sequence[OffsetAndMetadata], group: str) -> Progress:
    """An offset without metadata, as Kafka's tools set it, is a place to start afresh."""
    read, watermark = [], Progress.watermark
    for offset, metadata, _ in offsets:
        try:
            stored = json.loads(metadata) if metadata else {"format": _FORMAT, "read": offset}
            if stored["format"] != _FORMAT:
                raise ValueError
        except (KeyError, TypeError, ValueError):
            raise InputError(
                f"the offsets of group {group} are not this joiner's: set kafka.group_id"
            ) from None
        read.append(stored["read"])
        watermark = max(watermark, tuple(stored.get("watermark", watermark)))
    return Progress(tuple(offset.offset for offset in offsets), tuple(read), watermark)
