"""A joiner among others: it reads the partitions that the group gives it, and keeps a lane for each."""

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
from monolith_torch.streaming.joiner.reports import Report
from monolith_torch.streaming.joiner.rules import JoinCounts
from monolith_torch.streaming.joiner.timer_map import Disk, Waiting
from monolith_torch.streaming.joiner.topics.event_time import EventTime
from monolith_torch.streaming.joiner.topics.membership import Membership
from monolith_torch.streaming.joiner.topics.offsets import fetch_reports
from monolith_torch.streaming.joiner.topics.partition_join import Lane
from monolith_torch.streaming.joiner.topics.partitioning import Placement, check_inputs, check_unchanged
from monolith_torch.streaming.joiner.topics.plan import Plan

logger = logging.getLogger(__name__)

_ROUND_SECONDS = 0.1
_MOST_A_TRANSACTION = 20_000
_MOST_FAILURES = 8
_REPORT_SECONDS = 60


class TopicJoiner:
    def __init__(self, plan: Plan, admin: TopicAdmin, disk: Disk, memory: float) -> None:
        self._plan = plan
        self._admin = admin
        self._disk = disk
        self._memory = memory
        self._counts = JoinCounts()
        self._lanes: dict[int, Lane] = {}
        self._failures: Counter[int] = Counter()
        self._retry_at = 0.0
        self._decoder = Decoder(plan.options)
        self._first_records = [FirstRecords(topic, plan.options) for topic in plan.inputs]
        self._placement = Placement(plan.partition_count)
        self._time = EventTime(plan)
        # Of the partitions that have no lane here.
        self._others: dict[int, Report] = {}
        self._drain_to: dict[TopicPartition, int] = {}

    def run(self, drain: bool, stop: threading.Event) -> JoinCounts:
        plan = self._plan
        check_inputs(plan, self._admin)
        with ExitStack() as stack, explained(plan.inputs[0]):
            self._reader = stack.enter_context(connect_consumer(plan.inputs[0], plan.options))
            self._offsets = stack.enter_context(
                connect_consumer(plan.inputs[0], plan.options, group_id=plan.group, group_instance_id=None)
            )
            self._membership = stack.enter_context(closing(Membership(plan)))
            stack.callback(self._close_lanes, self._lanes)
            has_closed_all, may_commit, reported_at = True, False, time.monotonic()
            while not stop.is_set():
                is_settled = self._follow_group()
                self._read(_ROUND_SECONDS if has_closed_all else 0)
                has_answered = self._ask_brokers() and self._tell_time()
                is_drained = drain and is_settled and has_answered and self._is_at_end()
                for first in self._first_records:
                    first.check(is_last=is_drained)
                may_commit = has_answered and not any(first.are_unreadable for first in self._first_records)
                if may_commit:
                    is_drained = is_drained and self._have_others_drained()
                    has_closed_all = self._close_windows(is_drained)
                    if self._commit(eagerly=is_drained) and is_drained and has_closed_all:
                        self._time.warn_of_an_early_end([lane.clocks for lane in self._lanes.values()])
                        break
                if time.monotonic() - reported_at > _REPORT_SECONDS:
                    logger.info("%s", self._counts)
                    reported_at = time.monotonic()
            if may_commit:
                # A transaction begins only once readers can see the one before it, and so all our examples.
                self._commit(eagerly=True)
        return self._counts

    def _follow_group(self) -> bool:
        """Open, mend and close lanes as the group says. True if we have just those that it gives us."""
        if (numbers := self._membership.numbers) is None:
            return False
        before = dict(self._lanes)
        self._close_lanes(self._lanes.keys() - numbers)
        for number in sorted(numbers):
            if time.monotonic() >= self._retry_at:
                with self._retrying(number):
                    self._open_lane(number)
        if self._lanes != before:
            self._assign()
            # Before anything is read, so that a silence which ended while no joiner ran is known for one.
            self._tell_time()
            logger.info("joining partitions %s", sorted(self._lanes))
        return numbers == {number for number, lane in self._lanes.items() if lane.is_connected}

    def _open_lane(self, number: int) -> None:
        if (lane := self._lanes.get(number)) and not (lane.is_connected or lane.reconnect()):
            self._close_lanes([number])
        if number not in self._lanes:
            self._lanes[number] = Lane(self._plan, number, self._offsets, Waiting(self._disk), self._counts)

    def _close_lanes(self, numbers: Iterable[int]) -> None:
        for number in list(numbers):
            self._lanes.pop(number).close()

    def _assign(self) -> None:
        self._reader.assign([partition for lane in self._lanes.values() for partition in lane.partitions])
        for lane in self._lanes.values():
            for partition, offset in zip(lane.partitions, lane.join.offsets, strict=True):
                self._reader.seek(partition, offset)

    def _read(self, seconds: float) -> None:
        polled = self._decoder.poll(self._reader, _MOST_A_TRANSACTION, seconds)
        is_keyed = self._plan.partition_count > 1
        for number, lane in self._lanes.items():
            for side, partition in enumerate(lane.partitions):
                if messages := polled.get(partition):
                    is_new = lane.join.is_new(side, messages[-1].offset)
                    events, faults = lane.join.add(side, messages, keyed=is_keyed)
                    self._first_records[side].add(len(messages), faults)
                    written = [(message.timestamp or 0) / 1000 for _, _, message in events]
                    lane.clocks[side].saw([time for time, _, _ in events], written, is_new=is_new)
                    if is_keyed and not self._plan.custom_partitioner:
                        ids = (str(record["request_id"]) for _, record, _ in events)
                        self._placement.check(lane.join.sources[side], number, ids)
                # Past the markers of transactions too.
                lane.join.offsets[side] = self._reader.position(partition, timeout_ms=0)
            lane.join.waiting.spill(self._memory / len(self._lanes))

    def _ask_brokers(self) -> bool:
        """Tell each clock whether its partition is at its end. False if the brokers did not answer.

        This comes between reading and closing, so that an action that was written in time is never missed
        because its partition had been idle, or because a new partition took it.
        """
        partitions = [partition for lane in self._lanes.values() for partition in lane.partitions]
        asked_at, ends = time.monotonic(), None
        try:
            check_unchanged(self._plan, self._admin, 3)
            with explained(self._plan.inputs[0]):
                # On the reader's connection, this would queue behind a fetch that waits for records.
                ends = fetch_offsets(self._offsets.end_offsets, partitions, 3)
        except TransientError as error:
            logger.warning("%s (still trying)", error)
        # What was out of our reach for a while was out of the producers' too, and is not idle.
        is_prompt = time.monotonic() - asked_at < 1
        for lane in self._lanes.values():
            for partition, offset, clock in zip(lane.partitions, lane.join.offsets, lane.clocks, strict=True):
                end = max(ends[partition], self._reader.highwater(partition) or 0) if ends else math.inf
                clock.checked(is_prompt and offset >= end)
        return ends is not None

    def _tell_time(self) -> bool:
        """Hear from the other joiners, and renew each lane's report. False if the brokers did not answer."""
        numbers = set(range(self._plan.partition_count)) - self._lanes.keys()
        try:
            self._others = fetch_reports(self._plan, numbers, self._admin) if numbers else {}
        except TransientError as error:
            logger.warning("%s (still trying)", error)
            return False
        if not self._plan.custom_partitioner:
            self._placement.compare(self._others)
        lanes = self._lanes.values()
        self._time.update({number: lane.clocks for number, lane in self._lanes.items()}, self._others)
        for lane in lanes:
            lane.note(self._time.reached(lane.clocks), self._placement.possible)
        self._time.watch([lane.clocks for lane in lanes], sum(lane.join.open_count for lane in lanes))
        self._counts.held_seconds = math.ceil(self._time.held_seconds)
        return True

    def _is_at_end(self) -> bool:
        return all(clock.is_at_end for lane in self._lanes.values() for clock in lane.clocks)

    def _have_others_drained(self) -> bool:
        """Whether the other joiners have checked all that their partitions held when we first asked."""
        checked = {
            partition: offset
            for number, report in self._others.items()
            for partition, offset in zip(self._plan.partitions(number), report.checked, strict=True)
        }
        if unknown := list(checked.keys() - self._drain_to.keys()):
            with suppress(TransientError), explained(self._plan.inputs[0]):
                self._drain_to |= fetch_offsets(self._offsets.end_offsets, unknown, 3)
        return all(offset >= self._drain_to.get(partition, math.inf) for partition, offset in checked.items())

    def _close_windows(self, is_drained: bool) -> bool:
        """False if more windows are due than fit one transaction."""
        reports = [*self._others.values(), *(lane.report for lane in self._lanes.values())]
        until = math.inf if is_drained else min(report.reached for report in reports) - self._plan.grace
        has_closed_all = True
        for lane in self._lanes.values():
            if lane.is_ready:
                has_closed_all &= lane.join.close(until, _MOST_A_TRANSACTION)
                if is_drained:
                    lane.join.rewind(max(clock.newest for clock in lane.clocks), self._plan.grace)
        return has_closed_all

    def _commit(self, eagerly: bool) -> bool:
        """True if every lane did."""
        for number, lane in self._lanes.items():
            if lane.is_ready:
                with self._retrying(number):
                    lane.commit(eagerly=eagerly)
        return all(lane.is_ready for lane in self._lanes.values())

    @contextmanager
    def _retrying(self, number: int) -> Iterator[None]:
        """A lost broker is waited for, and a rebalance fences us. Any other refusal comes again and again."""
        try:
            yield
        except (BrokerError, TransientError) as error:
            now = time.monotonic()
            if now - self._retry_at > 30:
                self._failures.clear()
            self._failures[number] += isinstance(error, BrokerError)
            if self._failures[number] > _MOST_FAILURES:
                raise
            logger.warning("partition %d will be tried again: %s", number, error)
            self._retry_at = now + 1
