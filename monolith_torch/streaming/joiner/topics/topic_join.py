"""One joiner of a consumer group. It reads its assigned partitions, and keeps a join for each."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from monolith_torch.data.kafka.admin import TopicAdmin
from monolith_torch.data.kafka.client import (
    BrokerError,
    TopicPartition,
    connect_consumer,
    explained,
    fetch_offsets,
)
from monolith_torch.data.kafka.decoding import Decoder, FirstRecords
from monolith_torch.errors import TransientError
from monolith_torch.monitoring import JobMetric, counters
from monolith_torch.streaming.joiner.partition_status import PartitionStatus
from monolith_torch.streaming.joiner.spec import JoinCounts
from monolith_torch.streaming.joiner.timer_map import SpillStore, TimerMap
from monolith_torch.streaming.joiner.topics.context import JoinContext
from monolith_torch.streaming.joiner.topics.event_time import EventTime
from monolith_torch.streaming.joiner.topics.group_member import GroupMember
from monolith_torch.streaming.joiner.topics.offsets import fetch_statuses
from monolith_torch.streaming.joiner.topics.partition_join import PartitionJoin
from monolith_torch.streaming.joiner.topics.partitioning import (
    PartitionerCheck,
    check_inputs,
    check_unchanged,
)

logger = logging.getLogger(__name__)

_ROUND_SECONDS = 0.1
_MOST_A_TRANSACTION = 20_000
_MOST_FAILURES = 8
_REPORT_SECONDS = 60


class TopicJoiner:
    def __init__(self, context: JoinContext, admin: TopicAdmin, store: SpillStore, memory: float) -> None:
        self._context = context
        self._admin = admin
        self._store = store
        self._memory = memory
        self._counts = JoinCounts()
        self._joins: dict[int, PartitionJoin] = {}
        self._failures: Counter[int] = Counter()
        self._retry_at = 0.0
        self._decoder = Decoder(context.options)
        self._first_records = [FirstRecords(topic, context.options) for topic in context.inputs]
        self._partitioners = PartitionerCheck(context.partition_count)
        self._time = EventTime(context)
        # Of the partitions that have no join here.
        self._others: dict[int, PartitionStatus] = {}
        self._drain_to: dict[TopicPartition, int] = {}
        self._ends: dict[TopicPartition, int] = {}
        self._lag, self._event_time = 0, 0.0

    def metrics(self) -> Iterator[JobMetric]:
        """The Prometheus metrics. Any thread may call this."""
        yield JobMetric("lag_records", "Unread records of this joiner's partitions.", self._lag)
        if self._event_time > 0:
            yield JobMetric(
                "event_time_seconds", "The time up to which both inputs are complete.", self._event_time
            )
        waiting = sum(join.window.open_count for join in list(self._joins.values()))
        yield JobMetric("waiting_records", "Requests and actions whose windows are open.", waiting)
        yield from counters(self._counts)

    def run(self, drain: bool, stop: threading.Event) -> JoinCounts:
        context = self._context
        check_inputs(context, self._admin)
        with ExitStack() as stack, explained(context.inputs[0]):
            self._reader = stack.enter_context(connect_consumer(context.inputs[0], context.options))
            self._offsets = stack.enter_context(
                connect_consumer(
                    context.inputs[0], context.options, group_id=context.group, group_instance_id=None
                )
            )
            self._member = stack.enter_context(closing(GroupMember(context)))
            stack.callback(self._close_joins, self._joins)
            has_closed_all, may_commit, reported_at = True, False, time.monotonic()
            while not stop.is_set():
                is_settled = self._follow_group()
                self._read(_ROUND_SECONDS if has_closed_all else 0)
                has_answered = self._ask_brokers() and self._update_event_time()
                is_drained = drain and is_settled and has_answered and self._is_at_end()
                for first in self._first_records:
                    first.check(is_last=is_drained)
                may_commit = has_answered and not any(first.are_unreadable for first in self._first_records)
                if may_commit:
                    is_drained = is_drained and self._have_others_drained()
                    has_closed_all = self._close_windows(is_drained)
                    if self._commit(eagerly=is_drained) and is_drained and has_closed_all:
                        self._time.warn_of_an_early_end([join.clocks for join in self._joins.values()])
                        break
                if time.monotonic() - reported_at > _REPORT_SECONDS:
                    logger.info("%s", self._counts)
                    reported_at = time.monotonic()
            if may_commit:
                # A transaction begins only once readers can see the one before it, and so all our examples.
                self._commit(eagerly=True)
        return self._counts

    def _follow_group(self) -> bool:
        """Open, reconnect and close joins to match the assignment. True if they now match it."""
        if (numbers := self._member.numbers) is None:
            return False
        before = dict(self._joins)
        self._close_joins(self._joins.keys() - numbers)
        for number in sorted(numbers):
            if time.monotonic() >= self._retry_at:
                with self._retrying(number):
                    self._open_join(number)
        if self._joins != before:
            self._assign()
            # Before anything is read, so that a silence which ended while no joiner ran is known for one.
            self._update_event_time()
            logger.info("joining partitions %s", sorted(self._joins))
        return numbers == {number for number, join in self._joins.items() if join.is_connected}

    def _open_join(self, number: int) -> None:
        if (join := self._joins.get(number)) and not (join.is_connected or join.reconnect()):
            self._close_joins([number])
        if number not in self._joins:
            self._joins[number] = PartitionJoin(
                self._context, number, self._offsets, TimerMap(self._store), self._counts
            )

    def _close_joins(self, numbers: Iterable[int]) -> None:
        for number in list(numbers):
            self._joins.pop(number).close()

    def _assign(self) -> None:
        self._reader.assign([partition for join in self._joins.values() for partition in join.partitions])
        for join in self._joins.values():
            join.forget_waiting()
            self._reader.resume(*join.partitions)
            for partition, offset in zip(join.partitions, join.window.offsets, strict=True):
                self._reader.seek(partition, offset)

    def _read(self, seconds: float) -> None:
        polled = self._decoder.poll(self._reader, _MOST_A_TRANSACTION, seconds)
        is_keyed = self._context.partition_count > 1
        for number, join in self._joins.items():
            # Past the markers of transactions too.
            places = [self._reader.position(partition, timeout_ms=0) for partition in join.partitions]
            are_read = [
                place >= self._end_of(each) for place, each in zip(places, join.partitions, strict=True)
            ]
            due = join.due([polled.get(partition, []) for partition in join.partitions], are_read)
            for side, partition in enumerate(join.partitions):
                if messages := due[side]:
                    is_new = join.window.is_new(side, messages[-1].offset)
                    events, faults = join.window.add(side, messages, keyed=is_keyed)
                    self._first_records[side].add(len(messages), faults)
                    written = [(message.timestamp or 0) / 1000 for _, _, message in events]
                    join.clocks[side].saw([time for time, _, _ in events], written, is_new=is_new)
                    if is_keyed and not self._context.custom_partitioner:
                        ids = (str(record["request_id"]) for _, record, _ in events)
                        self._partitioners.check(join.window.sources[side], number, ids)
                waiting = join.order.waiting[side]
                join.window.offsets[side] = waiting[0].offset if waiting else places[side]
                (self._reader.pause if join.order.is_full(side) else self._reader.resume)(partition)
            join.window.pending.spill(self._memory / len(self._joins))

    def _end_of(self, partition: TopicPartition) -> float:
        """The partition's end offset as the brokers last reported it, or infinity if they have not."""
        return max(self._ends.get(partition, math.inf), self._reader.highwater(partition) or 0)

    def _ask_brokers(self) -> bool:
        """Tell each clock whether its partition is at its end. False if the brokers did not answer.

        This comes between reading and closing, so that an action that was written in time is never missed
        because its partition had been idle, or because a new partition took it.
        """
        partitions = [partition for join in self._joins.values() for partition in join.partitions]
        asked_at, ends = time.monotonic(), None
        try:
            check_unchanged(self._context, self._admin, 3)
            with explained(self._context.inputs[0]):
                # On the reader's connection, this would queue behind a fetch that waits for records.
                ends = fetch_offsets(self._offsets.end_offsets, partitions, 3)
        except TransientError as error:
            logger.warning("%s (still trying)", error)
        # What was out of our reach for a while was out of the producers' too, and is not idle.
        is_prompt, self._ends, lag = time.monotonic() - asked_at < 1, ends or {}, 0.0
        for join in self._joins.values():
            for partition, offset, clock in zip(
                join.partitions, join.window.offsets, join.clocks, strict=True
            ):
                lag += (unread := max(self._end_of(partition) - offset, 0))
                clock.checked(is_prompt and not unread)
        self._lag = int(lag) if lag < math.inf else self._lag
        return ends is not None

    def _update_event_time(self) -> bool:
        """Fetch the other joiners' statuses and update our own. False if the brokers did not answer."""
        numbers = set(range(self._context.partition_count)) - self._joins.keys()
        try:
            self._others = fetch_statuses(self._context, numbers, self._admin) if numbers else {}
        except TransientError as error:
            logger.warning("%s (still trying)", error)
            return False
        if not self._context.custom_partitioner:
            self._partitioners.compare(self._others)
        joins = self._joins.values()
        self._time.update({number: join.clocks for number, join in self._joins.items()}, self._others)
        for join in joins:
            join.note(self._time.reached(join.clocks), self._partitioners.possible)
        self._time.watch([join.clocks for join in joins], sum(join.window.open_count for join in joins))
        self._counts.held_seconds = math.ceil(self._time.held_seconds)
        return True

    def _is_at_end(self) -> bool:
        return all(clock.is_at_end for join in self._joins.values() for clock in join.clocks)

    def _have_others_drained(self) -> bool:
        """Whether the other joiners have checked all that their partitions held when we first asked."""
        checked = {
            partition: offset
            for number, status in self._others.items()
            for partition, offset in zip(self._context.partitions(number), status.checked, strict=True)
        }
        if unknown := list(checked.keys() - self._drain_to.keys()):
            with suppress(TransientError), explained(self._context.inputs[0]):
                self._drain_to |= fetch_offsets(self._offsets.end_offsets, unknown, 3)
        return all(offset >= self._drain_to.get(partition, math.inf) for partition, offset in checked.items())

    def _close_windows(self, is_drained: bool) -> bool:
        """False if more windows are due than fit one transaction."""
        statuses = [*self._others.values(), *(join.status for join in self._joins.values())]
        self._event_time = min(status.reached for status in statuses)
        until = math.inf if is_drained else self._event_time - self._context.grace
        has_closed_all = True
        for join in self._joins.values():
            if join.is_ready:
                has_closed_all &= join.window.close(until, _MOST_A_TRANSACTION)
                if is_drained:
                    join.window.rewind(max(clock.newest for clock in join.clocks), self._context.grace)
        return has_closed_all

    def _commit(self, eagerly: bool) -> bool:
        """Commit every join that is ready. True if all of them committed."""
        for number, join in self._joins.items():
            if join.is_ready:
                with self._retrying(number):
                    join.commit(eagerly=eagerly)
        return all(join.is_ready for join in self._joins.values())

    @contextmanager
    def _retrying(self, number: int) -> Iterator[None]:
        """Retry a partition after an error.

        Outages are retried for ever, and repeated broker errors raise.
        """
        # From the start of an attempt, or slow ones would never add up.
        is_afresh = time.monotonic() - self._retry_at > 30
        try:
            yield
        except (BrokerError, TransientError) as error:
            if is_afresh:
                self._failures.clear()
            self._failures[number] += isinstance(error, BrokerError)
            if self._failures[number] > _MOST_FAILURES:
                raise
            logger.warning("partition %d will be tried again: %s", number, error)
            self._retry_at = time.monotonic() + 1
