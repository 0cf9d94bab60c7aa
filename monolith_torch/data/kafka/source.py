"""A topic of examples as a source for training."""

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from monolith_torch.data.chunking import end_to_end
from monolith_torch.data.kafka.admin import check_exists
from monolith_torch.data.kafka.client import Options, commit_position, group_of
from monolith_torch.data.kafka.decoding import FirstRecords
from monolith_torch.data.kafka.json_columns import PackedValues, tabulate_json
from monolith_torch.data.kafka.reader import TopicReader
from monolith_torch.data.kafka.records import report_skipped
from monolith_torch.data.kafka.runs import DecodedRun, RunDecoder
from monolith_torch.data.kafka.topic import Topic
from monolith_torch.data.preparation.quantiles import is_unfitted
from monolith_torch.data.source import BatchSize, Chunk, Position, Share, Skipped, size_after
from monolith_torch.durations import Duration, to_seconds
from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.garbage import collected_rarely

logger = logging.getLogger(__name__)


class KafkaSource:
    """An endless stream of examples from a Kafka topic, for `Trainer.fit_online`. It needs the `kafka` extra.

    Only committed records are read. A record that `features` cannot encode is skipped, logged and counted
    in the attribute `malformed`.

    Args:
        url: The topic, as `kafka://host:port/topic`. Separate several brokers with commas.
        features: The features and labels to read from each record.
        options: Settings for kafka-python, such as `security_protocol`. It also takes `skip_unreadable`, and
            a Schema Registry's settings with the prefix `schema_registry_`.
        group: The consumer group to which checkpointed offsets are committed, for tools that monitor lag.
            A `group_id` in `options` overrides it.
        wait: How long to wait for a full batch before yielding a smaller one, in seconds or as text.

    Raises:
        InputError: If the URL or a setting is invalid, the login fails or the topic does not exist.
        TransientError: If no broker answers.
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
        self.features = features
        self.malformed = 0
        self._topic = Topic.parse(url)
        self._options = dict(options or {})
        self._group = group_of(options, group)
        self._wait = to_seconds(wait, "wait")
        self._skipped: Sequence[Skipped] = ()
        check_exists(self._topic, options)

    @property
    def fingerprint(self) -> str:
        # Not the brokers, whose addresses change while the offsets stay.
        return f"kafka:{self._topic.name}"

    def read(self, batch_size: BatchSize, position: Position, share: Share) -> Iterator[Chunk]:
        """Read encoded examples from the topic, without end. This is what a trainer calls.

        Args:
            batch_size: The maximum number of examples in a chunk, or a function that computes it from the
                number of examples read so far.
            position: The next offset of each partition, under the key `topic/partition`. A partition that is
                not listed is read from its beginning.
            share: The partitions that this worker reads, as its `index` among `count` workers.

        Yields:
            Chunks with `examples`, as `Features.encode` returns them, the `position` that they reach and the
                `lag` in records. A chunk is empty when there was nothing to read.

        Raises:
            InputError: If quantiles are not fitted, none of the first records can be used, retention has
                removed records that are still needed, or the topic was deleted and created again.
            TransientError: If no broker answers when reading starts. Later outages are waited out.
        """
        if spec := next(filter(is_unfitted, self.features.ids), None):
            raise InputError(f"feature {spec.name!r} takes its quantiles from history: train on files first")
        unseen = {*self.features.columns, *(label.column for label in self.features.label_specs)}
        first, given = FirstRecords(self._topic, self._options), 0
        reader = TopicReader(self._topic, self._options, position, share, RunDecoder)
        with closing(reader), collected_rarely():
            ahead = self._encode([], reader.position, unseen)
            while True:
                size = size_after(batch_size, given)
                room, parts = size - ahead.left, [self._take(ahead, size, first)] if ahead.left else []
                if room > 0:
                    ahead = self._encode(reader.poll(room, self._wait), reader.position, unseen)
                    parts.append(self._take(ahead, room, first))
                first.check()
                examples = end_to_end(parts)
                given += len(examples)
                lag = reader.lag(reached := ahead.position())
                try:
                    yield Chunk(examples, {} if first.are_unreadable else reached, lag)
                except GeneratorExit:
                    # A pass that drains the topic must not end well having learned nothing.
                    first.check(is_last=not lag)
                    raise

    def skip(self, stretches: Sequence[Skipped]) -> None:
        """Make later reads leave out these ranges of offsets."""
        self._skipped = stretches

    def acknowledge(self, position: Position) -> None:
        commit_position(self._topic, self._options, self._group, position)

    def _encode(self, runs: list[DecodedRun], position: Position, unseen: set[str]) -> "_EncodedRuns":
        for key, start, stop in self._skipped:
            runs = [
                run.without(start, stop) if self._topic.key(run.partition) == key else run for run in runs
            ]
        values = PackedValues.joined([run.values for run in runs])
        raw, reasons = tabulate_json(values, self.features)
        examples, bad_values = self.features.encode_valid(raw)
        if unseen and len(examples):
            # A stream may leave a field out, so a misspelled name cannot be an error.
            for name in unseen - set(raw.column_names):
                logger.warning("%s: the first records have no field %r", self._topic, name)
            unseen.clear()
        parsed = np.delete(np.arange(len(values.bounds)), list(reasons))
        reasons |= {int(parsed[place]): reason for place, reason in bad_values.items()}
        return _EncodedRuns(self._topic, runs, examples, reasons, position)

    def _take(self, ahead: "_EncodedRuns", most: int, first: FirstRecords) -> pa.Table:
        examples, faults = ahead.take(most)
        first.add(len(examples) + len(faults), [reason for _, reason in faults])
        for where, reason in faults:
            self.malformed += 1
            report_skipped("malformed", self.malformed, where, reason)
        return examples

    def __repr__(self) -> str:
        return f"KafkaSource({str(self._topic)!r})"


class _EncodedRuns:
    """The records of many chunks, encoded at once and handed out in order.

    `reasons` has the rows that gave no example, and `end` is the position past all of them.
    """

    def __init__(
        self, topic: Topic, runs: list[DecodedRun], examples: pa.Table, reasons: dict[int, str], end: Position
    ) -> None:
        self._keys = [topic.key(run.partition) for run in runs]
        self._offsets = [run.offsets for run in runs]
        self._starts = [0, *accumulate(map(len, self._offsets))]
        self._examples, self._reasons, self._bad_rows = examples, reasons, sorted(reasons)
        self._end = end
        self._row = 0

    @property
    def left(self) -> int:
        return self._starts[-1] - self._row

    def take(self, most: int) -> tuple[pa.Table, list[tuple[str, str]]]:
        """The examples of the next `most` records, and the place of each bad one with its reason."""
        start, count = self._row, min(most, self.left)
        self._row += count
        before, after = bisect_left(self._bad_rows, start), bisect_left(self._bad_rows, self._row)
        bad = self._bad_rows[before:after]
        faults = [("{} offset {}".format(*self._place(row)), self._reasons[row]) for row in bad]
        return self._examples.slice(start - before, count - len(bad)), faults

    def position(self) -> Position:
        """Return the offset of each partition's first record that has not been taken yet."""
        firsts = [
            max(start, self._row) for start, stop in pairwise(self._starts) if stop > max(start, self._row)
        ]
        return {**self._end, **dict(map(self._place, reversed(firsts)))}

    def _place(self, row: int) -> tuple[str, int]:
        run = bisect_right(self._starts, row) - 1
        return self._keys[run], int(self._offsets[run][row - self._starts[run]])
