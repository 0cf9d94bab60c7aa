"""A topic of examples as a source for training."""

import logging
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import pyarrow as pa

from monolith_torch.data.kafka.admin import check_exists
from monolith_torch.data.kafka.client import Options, commit_position, group_of
from monolith_torch.data.kafka.decoding import FirstRecords
from monolith_torch.data.kafka.reader import TopicReader
from monolith_torch.data.kafka.records import parse_records, report_skipped
from monolith_torch.data.kafka.topic import Topic
from monolith_torch.data.preparation import is_unfitted
from monolith_torch.data.source import BatchSize, Chunk, Position, Share, size_after
from monolith_torch.durations import Duration, to_seconds
from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.garbage import collected_rarely

logger = logging.getLogger(__name__)


class KafkaSource:
    """The committed records of `kafka://host:port/topic`, without end.

    `options` are kafka-python's settings. A batch that is not full after `wait` is yielded as it is. A record
    that `features` cannot read is skipped, logged and counted in `malformed`. Checkpointed offsets are shown
    to lag tools under `group`, unless `options` has a `group_id`.
    """

    rows = None

    def __init__(
        self,
        url: str,
        features: Features,
        *,
        options: Options = None,
        group: str = "monolith-train",
        wait: Duration = 0.2,
    ) -> None:
        if not features.labels:
            raise InputError("training on a topic needs a label")
        self.features = features
        self.malformed = 0
        self._topic = Topic.parse(url)
        self._options = dict(options or {})
        self._group = group_of(options, group)
        self._wait = to_seconds(wait, "wait")
        check_exists(self._topic, options)

    @property
    def fingerprint(self) -> str:
        # Not the brokers, whose addresses change while the offsets stay.
        return f"kafka:{self._topic.name}"

    def read(self, batch_size: BatchSize, position: Position, share: Share) -> Iterator[Chunk]:
        """A partition that `position` lacks is read from its beginning."""
        if spec := next(filter(is_unfitted, self.features.ids), None):
            raise InputError(f"feature {spec.name!r} takes its quantiles from history: train on files first")
        unseen = {*self.features.columns, *(label.column for label in self.features.label_specs)}
        first, given = FirstRecords(self._topic, self._options), 0
        with closing(TopicReader(self._topic, self._options, position, share)) as reader, collected_rarely():
            while True:
                messages = reader.poll(size_after(batch_size, given), self._wait)
                examples, reasons = self._encode(messages, unseen)
                given += len(examples)
                first.add(len(messages), reasons)
                first.check()
                try:
                    yield Chunk(examples, {} if first.are_unreadable else reader.position, lag := reader.lag)
                except GeneratorExit:
                    # A pass that drains the topic must not end well having learned nothing.
                    first.check(is_last=not lag)
                    raise

    def acknowledge(self, position: Position) -> None:
        commit_position(self._topic, self._options, self._group, position)

    def _encode(self, messages: list[Any], unseen: set[str]) -> tuple[pa.Table, list[str]]:
        """The examples, and what is wrong with each message that gave none."""
        records, reasons = parse_records([message.value for message in messages])
        parsed = [row for row in range(len(records)) if row not in reasons]
        raw = self.features.tabulate([records[row] for row in parsed] if reasons else records)
        examples, bad_values = self.features.encode_valid(raw)
        if unseen and len(examples):
            # A stream may leave a field out, so a misspelled name cannot be an error.
            for name in unseen - set(raw.column_names):
                logger.warning("%s: the first records have no field %r", self._topic, name)
            unseen.clear()
        faults = reasons | {parsed[place]: reason for place, reason in bad_values.items()}
        for row, reason in sorted(faults.items()):
            self.malformed += 1
            where = f"{self._topic.key(messages[row].partition)} offset {messages[row].offset}"
            report_skipped("malformed", self.malformed, where, reason)
        return examples, [faults[row] for row in sorted(faults)]

    def __repr__(self) -> str:
        return f"KafkaSource({str(self._topic)!r})"
