"""The windowed join of one partition of requests and actions. Its only I/O is to its own cache.

Requests, and actions that no request has claimed, leave the state in the order of (event time, key). The
watermark is the last such pair to have left. So for any record that is read again, one comparison shows
whether it was already processed.

With `emit=early`, examples are emitted as soon as their records are read, so the offsets show which have
been. The request still stays in the state, to wait for its actions.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np

from monolith_torch.data.kafka.records import Record, report_skipped
from monolith_torch.features.columns.times import refuse_dates_as_seconds
from monolith_torch.streaming.events import Message, to_dead_letter
from monolith_torch.streaming.joiner.early import EarlyExamples
from monolith_torch.streaming.joiner.labeller import Observation
from monolith_torch.streaming.joiner.messages import ACTIONS, FEATURES, read_messages
from monolith_torch.streaming.joiner.offset_retention import OffsetRetention
from monolith_torch.streaming.joiner.partition_status import PartitionStatus
from monolith_torch.streaming.joiner.spec import JoinCounts, JoinSpec, Outcome
from monolith_torch.streaming.joiner.timer_map import Entry, TimerMap

PAST_ITS_WINDOW = "it came after its request's window had closed"
NO_REQUEST = "no request near its time has its request_id"

# Under "r" + id waits a request, as [timer, offset, time, its set of observations or None, record].
# Once it has left, its record is None and it stays for one more window, to tell late actions from orphans.
# Under "a" + id wait the unclaimed actions, as [the earliest time, a heap of _Action].
_TIMER, _OFFSET, _TIME, _OBSERVED, _RECORD = range(5)
_LAST_KEY = "z"
_NOTHING: Outcome = frozenset()
# (time, offset, record, what it says)
_Action = tuple[float, int, bytes, Observation]


@dataclass(frozen=True)
class JoinProgress:
    """All that a new owner needs. The offsets are those of the features and of the actions."""

    needed: tuple[int, ...] = (0, 0)
    read: tuple[int, ...] = (0, 0)
    watermark: tuple[float, str] = (-1.0, "")
    status: PartitionStatus = field(default=PartitionStatus(), compare=False)


@dataclass
class JoinOutput:
    examples: list[tuple[str, bytes]] = field(default_factory=list)
    dead_letters: list[bytes] = field(default_factory=list)


class WindowJoin:
    """Feed it with `add`, from `start.needed` on, let time pass with `close`, and `take` the results.

    Records before `start.read` have been counted and reported already, so they only rebuild the state.
    Until that is done, which `is_replaying` tells, neither `close` nor `progress` may be called. If examples
    leave early, no later record may be added either.
    """

    def __init__(self, spec: JoinSpec, pending: TimerMap, counts: JoinCounts, start: JoinProgress) -> None:
        self.pending = pending
        # The next offset of each input, and how dead letters name it.
        self.offsets = list(start.needed)
        self.sources = ["features", "actions"]
        self._spec = spec
        self._counts = counts
        self._start = start
        self._watermark = start.watermark
        self._retention = [OffsetRetention(spec.window / 16), OffsetRetention(spec.window / 16)]
        self._remembered = 0
        # The sources whose first times have been looked at.
        self._in_seconds: set[str] = set()
        self._output = JoinOutput()
        self._revisions = EarlyExamples(spec)

    @property
    def is_replaying(self) -> bool:
        return any(offset < read for offset, read in zip(self.offsets, self._start.read, strict=True))

    @property
    def replays_until(self) -> Sequence[int] | None:
        return self._start.read if self.is_replaying else None

    @property
    def open_count(self) -> int:
        """The requests whose windows are open, and the request ids with actions that none has claimed."""
        return len(self.pending) - self._remembered

    def add(
        self, side: int, messages: Sequence[Message], *, keyed: bool = False
    ) -> tuple[list[tuple[float, Record, Any]], list[str]]:
        """Take in the next messages of one input.

        Returns the time, fields and message of the well-formed ones, and what is wrong with the others.
        """
        records, times, observations, faults = read_messages(self._spec, side, messages, keyed)
        if not self._spec.time_format and self.sources[side] not in self._in_seconds:
            refuse_dates_as_seconds(
                np.array(times, float), f"the times in {self.sources[side]}", "the window"
            )
            self._in_seconds |= {self.sources[side]} if len(faults) < len(messages) else set()
        for row, reason in faults.items():
            if self.is_new(side, messages[row].offset):
                self._refuse("malformed", reason, side, messages[row].offset, messages[row].value)
        rows = [row for row in range(len(messages)) if row not in faults]
        events = [(float(times[row]), records[row], messages[row]) for row in rows]
        if events:
            self._retention[side].add(messages[0].offset, max(map(itemgetter(0), events)))
        if side == FEATURES:
            for time, record, message in events:
                self._add_request(time, record, message)
        else:
            for row, (time, record, message) in zip(rows, events, strict=True):
                self._add_action(time, record, message, observations.get(row))
        self.offsets[side] = messages[-1].offset + 1
        return events, list(faults.values())

    def close(self, clock: float, limit: int) -> bool:
        """End up to `limit` of the windows that close before event time `clock`. True if that was all."""
        requests = []
        for _ in range(limit):
            if (first := self.pending.pop_first(clock - self._spec.window)) is None:
                break
            key, entry = first
            if key[0] == "a":
                self._expire_actions(key, entry)
            elif entry[_RECORD] is None:
                self._remembered -= 1
            else:
                if (mark := (entry[_TIME], key)) > self._watermark:
                    self._watermark = mark
                seen = entry[_OBSERVED]
                if not self._spec.is_early:
                    requests.append((key[1:], frozenset(seen) if seen else _NOTHING, entry[_RECORD]))
                if clock < math.inf:
                    self._remember(key, entry)
        examples, positives = self._spec.examples(requests)
        self._output.examples += examples
        self._counts.examples += len(examples)
        self._counts.positives += positives
        self._counts.sampled_out += len(requests) - len(examples)
        return first is None

    def rewind(self, clock: float, grace: float) -> None:
        """Once the state is empty, reset a watermark that wrongly dated records have put past `clock`.

        Otherwise every request would be late until then. Nothing is read again, so nothing is emitted twice.
        """
        if not len(self.pending) and self._watermark[0] > clock + grace:
            self._watermark = max(self._start.watermark, (clock, _LAST_KEY))

    def take(self) -> JoinOutput:
        output, self._output = self._output, JoinOutput()
        output.examples += self._revisions.take(self._counts)
        return output

    def progress(self) -> JoinProgress:
        """Where a new owner would start, once everything taken so far is committed."""
        passed = self._watermark[0] if self.open_count else math.inf
        held = [retention.release(passed) for retention in self._retention]
        needed = [read if oldest is None else oldest for oldest, read in zip(held, self.offsets, strict=True)]
        return JoinProgress(tuple(needed), tuple(self.offsets), self._watermark)

    def is_new(self, side: int, offset: int) -> bool:
        return offset >= self._start.read[side]

    def _add_request(self, time: float, record: Record, message: Message) -> None:
        request_id = str(record["request_id"])
        is_new = message.offset >= self._start.read[FEATURES]
        self._counts.requests += is_new
        key, value = "r" + request_id, message.value
        first = self.pending.get(key)
        if first and (first[_RECORD] is not None or time <= first[_TIMER]):
            self._counts.duplicates += is_new
            # A new owner that read this record without the first would take it for a request.
            self._retention[FEATURES].extend(first[_OFFSET], time)
            return
        has_left = (time, key) <= self._watermark
        if has_left and is_new:
            self._refuse("late", "its window had closed when it arrived", FEATURES, message.offset, value)
            return
        request: Entry = [time, message.offset, time, None, self._spec.unlabelled(record, value)]
        self._remembered -= first is not None
        self._remember(key, request) if has_left else self.pending.put(key, request)
        if is_new and self._spec.is_early:
            self._revisions.begin(request_id, time, request[_RECORD])
        ahead = self.pending.pop("a" + request_id)
        if ahead and (unclaimed := [a for a in sorted(ahead[1]) if not self._claim(request_id, request, a)]):
            self.pending.put("a" + request_id, [unclaimed[0][0], unclaimed])

    def _remember(self, key: str, request: Entry) -> None:
        request[_TIMER] = request[_TIME] + self._spec.window
        request[_OBSERVED] = request[_RECORD] = None
        self.pending.put(key, request)
        self._remembered += 1

    def _add_action(self, time: float, record: Record, message: Message, seen: Observation | None) -> None:
        request_id = str(record["request_id"])
        is_new = self.is_new(ACTIONS, message.offset)
        self._counts.actions += is_new
        if seen is None:
            if is_new:
                self._counts.ignored += 1
                reason = self._spec.labeller.why_ignored(record)
                report_skipped("ignored", self._counts.ignored, self._where(ACTIONS, message.offset), reason)
            return
        key, action = "a" + request_id, (time, message.offset, message.value, seen)
        if (request := self.pending.get("r" + request_id)) and self._claim(request_id, request, action):
            return
        if is_new and (time, key) <= self._watermark:
            self._refuse("late", "it arrived more than a window late", ACTIONS, message.offset, message.value)
            return
        entry = self.pending.get(key) or [math.inf, []]
        heapq.heappush(entry[1], action)
        if time < entry[_TIMER]:
            entry[_TIMER] = time
            self.pending.put(key, entry)

    def _claim(self, id: str, request: Entry, action: _Action) -> bool:
        """Make the action a label or a late record, unless it is too early to belong to this request."""
        time, offset, value, seen = action
        closing_time = request[_TIME] + self._spec.window
        # An action may seem to come before its request, since the two are timed by different clocks.
        if time < request[_TIME] - self._spec.window:
            return False
        is_new = self.is_new(ACTIONS, offset) or self.is_new(FEATURES, request[_OFFSET])
        if time <= closing_time and request[_RECORD] is not None:
            observed = request[_OBSERVED] = request[_OBSERVED] or set()
            self._counts.duplicates += is_new and seen in observed
            if is_new and self._spec.is_early and seen not in observed:
                self._revisions.revise(id, request[_TIME], time, observed, request[_RECORD])
            observed.add(seen)
        elif is_new:
            self._refuse("late", PAST_ITS_WINDOW, ACTIONS, offset, value)
        # A new owner needs the action for the label, and the request to know that the action is no orphan.
        if time > request[_TIME]:
            self._retention[FEATURES].extend(request[_OFFSET], min(time, closing_time))
        else:
            self._retention[ACTIONS].extend(offset, request[_TIME])
        return True

    def _expire_actions(self, key: str, entry: Entry) -> None:
        mark, actions = (entry[_TIMER], key), entry[1]
        self._watermark = max(self._watermark, mark)
        while actions and actions[0][0] == entry[_TIMER]:
            _, offset, value, _ = heapq.heappop(actions)
            if mark > self._start.watermark:
                self._refuse("orphaned", NO_REQUEST, ACTIONS, offset, value)
        if actions:
            self.pending.put(key, [actions[0][0], actions])

    def _refuse(self, reason: str, detail: str, side: int, offset: int, value: bytes) -> None:
        count = getattr(self._counts, reason) + 1
        setattr(self._counts, reason, count)
        report_skipped(reason, count, self._where(side, offset), detail)
        self._output.dead_letters.append(to_dead_letter(reason, detail, self.sources[side], offset, value))

    def _where(self, side: int, offset: int) -> str:
        return f"record {offset} of {self.sources[side]}"
