"""The dump job: a topic to Parquet files, each record exactly once."""

import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from monolith_torch.data.kafka.admin import check_exists
from monolith_torch.data.kafka.client import Options, commit_position, group_of
from monolith_torch.data.kafka.decoding import FirstRecords
from monolith_torch.data.kafka.reader import TopicReader
from monolith_torch.data.kafka.records import report_skipped
from monolith_torch.data.kafka.sink import Sink, open_sink
from monolith_torch.data.kafka.topic import Topic, is_topic
from monolith_torch.data.source import Position, Share
from monolith_torch.durations import Duration, to_seconds
from monolith_torch.errors import InputError
from monolith_torch.features.columns.times import check_time_format
from monolith_torch.io import Location
from monolith_torch.monitoring import JobMetric, counters, exporting
from monolith_torch.streaming.dumper.folder import TIME_UNITS, DumpFolder
from monolith_torch.streaming.events import read_events, to_dead_letter
from monolith_torch.streaming.inferred_schema import InferredSchema

logger = logging.getLogger(__name__)

_MOST_BYTES_A_COMMIT = 64 << 20
_MEDIAN_RECORDS = 15


@dataclass
class DumpCounts:
    """What one call of `dump` added to its folder.

    Args:
        records: Records written.
        malformed: Records skipped because they were unreadable or did not fit the schema.
        files: Parquet files written.
        commits: Commits made.
    """

    records: int = 0
    malformed: int = 0
    files: int = 0
    commits: int = 0


def dump(
    *,
    input: str,
    output: Location,
    partition_by: str = "date",
    timestamp: str = "timestamp",
    time_format: str | None = None,
    interval: Duration = "5m",
    max_records: int = 250_000,
    dead_letter: Location | None = None,
    metrics_host: str = "127.0.0.1",
    metrics_port: int | None = None,
    kafka: Options = None,
    drain: bool = False,
    stop: threading.Event | None = None,
) -> DumpCounts:
    """Copy a Kafka topic into a folder of Parquet files, each record exactly once.

    The job continues from the last commit in `output`. It commits after `interval`, after `max_records` or
    64 MB of records, and when it ends. A second job on the same folder stops the first.

    Args:
        input: The topic to read, as `kafka://host:port/topic`.
        output: The folder to write to, as a path or URL. It must be new, empty or a dump of the same topic.
        partition_by: The period that each subfolder covers, in UTC: `hour`, `date`, `month` or `year`.
        timestamp: The field that holds a record's time. A record without it is malformed.
        time_format: How timestamps are written, if not as unix seconds, milliseconds or ISO 8601. It takes
            the same values as in `mt.data.files`.
        interval: The longest time between commits while records arrive.
        max_records: The most records in one commit.
        dead_letter: A topic or JSON Lines file that receives the malformed records.
        metrics_host: The address on which Prometheus metrics are served.
        metrics_port: The port on which Prometheus metrics are served. By default there are none.
        kafka: Settings for the kafka-python clients, such as `security_protocol`.
        drain: Whether to stop at the end of the topic instead of waiting for more records.
        stop: An event that makes the job commit and return once it is set.

    Returns:
        The numbers of records, malformed records, files and commits that this call added.

    Raises:
        InputError: A setting is invalid, the topic does not exist, its first records are all unreadable,
            `output` holds other files, or another job has started on `output`.
        TransientError: No broker can be reached at the start, or the file system is unavailable.
    """
    topic, seconds, stop = Topic.parse(input), to_seconds(interval, "interval"), stop or threading.Event()
    if partition_by not in TIME_UNITS:
        raise InputError(f"partition_by={partition_by} is not one of {', '.join(TIME_UNITS)}")
    if max_records < 1:
        raise InputError(f"max_records={max_records} must be at least 1")
    if is_topic(output):
        raise InputError(f"output={output} is a topic, and a dump goes to a folder")
    check_time_format(time_format)
    check_exists(topic, kafka)
    group = group_of(kafka, f"monolith-dump-{topic.name}")
    with ExitStack() as stack:
        sink = stack.enter_context(open_sink(dead_letter, kafka)) if dead_letter else None
        folder = DumpFolder(output, topic.name, partition_by)
        writer = _DumpWriter(folder, topic, timestamp, time_format, sink)
        reader = stack.enter_context(closing(TopicReader(topic, kafka, folder.position, Share())))
        stack.enter_context(exporting("dump", writer.metrics, metrics_host, metrics_port))
        first = FirstRecords(topic, kafka)
        messages: list[Any] = []
        size, deadline, is_over = 0, time.monotonic() + seconds, False
        while not is_over:
            polled = reader.poll(max(1, min(max_records - len(messages), 10_000)), 0.1)
            messages += polled
            writer.lag, writer.waiting = reader.lag({}), len(messages)
            size += sum(len(message.value or b"") for message in polled)
            is_drained = drain and reader.is_drained()
            if not first.is_settled:
                *_, reasons = read_events([message.value for message in polled], timestamp, time_format)
                first.add(len(polled), [reasons[row] for row in sorted(reasons)])
                first.check(is_last=is_drained)
            is_over = is_drained or stop.is_set()
            is_full = len(messages) >= max_records or size >= _MOST_BYTES_A_COMMIT
            if (is_over or is_full or time.monotonic() >= deadline) and not first.are_unreadable:
                if reader.position != folder.position:
                    writer.commit(messages, reader.position)
                    commit_position(topic, kafka, group, folder.position)
                    logger.info("%s", writer.counts)
                messages, size, deadline = [], 0, time.monotonic() + seconds
    return writer.counts


class _DumpWriter:
    def __init__(
        self, folder: DumpFolder, topic: Topic, timestamp: str, time_format: str | None, sink: Sink | None
    ) -> None:
        self.counts, self.lag, self.waiting = DumpCounts(), 0, 0
        self._event_time = self._committed_at = math.nan
        self._folder = folder
        self._topic = topic
        self._timestamp, self._time_format = timestamp, time_format
        self._sink = sink
        self._schema = InferredSchema()
        self._schema.observe([dict.fromkeys(folder.fields)])

    def metrics(self) -> Iterator[JobMetric]:
        """The Prometheus metrics. Any thread may call this."""
        yield JobMetric("lag_records", "Unread records of the topic.", self.lag)
        yield JobMetric("waiting_records", "Records read and waiting for the next commit.", self.waiting)
        yield JobMetric(
            "event_time_seconds", "The median time of the last commit's newest records.", self._event_time
        )
        yield JobMetric("commit_time_seconds", "When the last commit was made.", self._committed_at)
        yield from counters(self.counts)

    def commit(self, messages: Sequence[Any], position: Position) -> None:
        records, times, reasons = read_events(
            [message.value for message in messages], self._timestamp, self._time_format
        )
        rows = [row for row in range(len(messages)) if row not in reasons]
        self._schema.observe(well_formed := [records[row] for row in rows])
        table, misfits = self._schema.tabulate(well_formed)
        reasons |= {rows[place]: reason for place, reason in misfits.items()}
        self._refuse(messages, reasons)
        kept = np.array([times[row] for row in rows if row not in reasons], float)
        self.counts.files += self._folder.commit(table, kept, position)
        self.counts.records += len(table)
        self.counts.commits += 1
        self._committed_at = time.time()
        self._event_time = float(np.median(kept[-_MEDIAN_RECORDS:])) if len(kept) else self._event_time

    def _refuse(self, messages: Sequence[Any], reasons: dict[int, str]) -> None:
        for row, reason in sorted(reasons.items()):
            message, source = messages[row], self._topic.key(messages[row].partition)
            self.counts.malformed += 1
            report_skipped("malformed", self.counts.malformed, f"record {message.offset} of {source}", reason)
            if self._sink:
                self._sink.write(to_dead_letter("malformed", reason, source, message.offset, message.value))
        if self._sink:
            self._sink.flush()
