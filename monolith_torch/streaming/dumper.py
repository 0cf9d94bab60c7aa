"""The dump job: a topic to Parquet files, each record exactly once.

A commit writes its files under new names and then a manifest, which lists them with the offsets that they
reach. Only the manifest counts: a job that starts removes any file that none lists, and reads on from there.
"""

import logging
import posixpath
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from monolith_torch.data.kafka_client import Options, commit_position, count_partitions, group_of
from monolith_torch.data.kafka_dump import DATA_FILE, Manifests, TakenOverError
from monolith_torch.data.kafka_reader import TopicReader
from monolith_torch.data.kafka_records import report_skipped
from monolith_torch.data.kafka_sink import Sink, open_sink
from monolith_torch.data.kafka_topic import Topic, is_topic
from monolith_torch.data.listing import first_line
from monolith_torch.data.source import Position, Share
from monolith_torch.durations import Duration, to_seconds
from monolith_torch.errors import InputError
from monolith_torch.files import Location
from monolith_torch.streaming.columns import Columns
from monolith_torch.streaming.events import read_events, to_dead_letter

logger = logging.getLogger(__name__)

_TIME_UNITS = {"hour": "h", "date": "D", "month": "M", "year": "Y"}
_MOST_BYTES_A_COMMIT = 64 << 20


@dataclass
class DumpCounts:
    """What one run added."""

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
    interval: Duration = "5m",
    max_records: int = 250_000,
    dead_letter: Location | None = None,
    kafka: Options = None,
    drain: bool = False,
    stop: threading.Event | None = None,
) -> DumpCounts:
    """Copy the topic `input` into the folder `output`, going on from where the last run there ended.

    Files go in a folder for each hour, date, month or year (`partition_by`) of the field `timestamp`, in UTC.
    A commit comes after `interval` or `max_records`, and when `stop` is set or, with `drain`, the topic has
    been read to its end.
    """
    topic, seconds, stop = Topic.parse(input), to_seconds(interval, "interval"), stop or threading.Event()
    if partition_by not in _TIME_UNITS:
        raise InputError(f"partition_by={partition_by} is not one of {', '.join(_TIME_UNITS)}")
    if max_records < 1:
        raise InputError(f"max_records={max_records} must be at least 1")
    if is_topic(output):
        raise InputError(f"output={output} is a topic, and a dump goes to a folder")
    count_partitions(topic, kafka)
    group = group_of(kafka, f"monolith-dump-{topic.name}")
    with ExitStack() as stack:
        sink = stack.enter_context(open_sink(dead_letter, kafka)) if dead_letter else None
        with _explained(output):
            writer = _Writer(output, topic, partition_by, timestamp, sink)
        reader = stack.enter_context(closing(TopicReader(topic, kafka, writer.position, Share())))
        is_over = False
        while not is_over:
            messages: list[Any] = []
            size, deadline = 0, time.monotonic() + seconds
            while not is_over and len(messages) < max_records and size < _MOST_BYTES_A_COMMIT:
                polled = reader.poll(min(max_records - len(messages), 10_000), 0.1)
                messages += polled
                size += sum(message.serialized_value_size for message in polled)
                is_over = stop.is_set() or (drain and reader.is_drained())
                if time.monotonic() >= deadline:
                    break
            if reader.position != writer.position:
                with _explained(output):
                    writer.commit(messages, reader.position)
                commit_position(topic, kafka, group, writer.position)
                logger.info("%s", writer.counts)
    return writer.counts


@contextmanager
def _explained(output: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        # WebHDFS raises RuntimeError for a NameNode's refusal, such as safe mode or a full quota.
        raise InputError(f"{output} cannot be written: {first_line(error)}") from error


class _Writer:
    def __init__(
        self, url: Location, topic: Topic, partition_by: str, timestamp: str, sink: Sink | None
    ) -> None:
        self.counts = DumpCounts()
        self.position: Position = {}
        self._manifests = Manifests(url)
        self._fs, self._root = self._manifests.fs, self._manifests.root
        self._topic = topic
        self._partition_by = partition_by
        self._timestamp = timestamp
        self._sink = sink
        self._columns = Columns()
        self._number = self._manifests.latest()
        if self._number:
            latest = self._manifests.read(self._number)
            if latest["topic"] != topic.name:
                raise InputError(f"{url} is a dump of the topic {latest['topic']}, not of {topic.name}")
            self.position = latest["position"]
        elif self._fs.exists(self._root) and not all(map(_is_draft, self._fs.find(self._root))):
            raise InputError(f"{url} holds files but is not a dump: name a new folder")
        self._take_over()

    def commit(self, messages: Sequence[Any], position: Position) -> None:
        records, times, reasons = read_events([message.value for message in messages], self._timestamp)
        rows = [row for row in range(len(messages)) if row not in reasons]
        self._columns.observe(well_formed := [records[row] for row in rows])
        table, misfits = self._columns.tabulate(well_formed)
        reasons |= {rows[place]: reason for place, reason in misfits.items()}
        self._refuse(messages, reasons)
        names = self._write_files(table, np.array([times[row] for row in rows if row not in reasons], float))
        self._add_manifest(position, names)
        self.counts.records += len(table)
        self.counts.files += len(names)
        self.counts.commits += 1

    def _take_over(self) -> None:
        """Claim the next number, so that an earlier job can commit no more, and remove what it left."""
        self._fs.makedirs(f"{self._root}/_manifests", exist_ok=True)
        self._add_manifest(self.position, [])
        listed = dict.fromkeys(self._manifests.files(self._number))
        if listed:
            # So that a rare field has its column in later files too.
            with suppress(FileNotFoundError), self._fs.open(f"{self._root}/{next(reversed(listed))}") as file:
                self._columns.observe([dict.fromkeys(pq.read_schema(file).names)])
        for path in self._fs.find(self._root):
            name = posixpath.relpath(path, self._root)
            found = DATA_FILE.fullmatch(name)
            if _is_draft(path) or (found and int(found["number"]) <= self._number and name not in listed):
                with suppress(FileNotFoundError):
                    self._fs.rm_file(path)

    def _add_manifest(self, position: Position, names: Sequence[str]) -> None:
        try:
            self._manifests.commit(self._number + 1, self._topic.name, position, names)
        except TakenOverError:
            for name in names:
                with suppress(FileNotFoundError):
                    self._fs.rm_file(f"{self._root}/{name}")
            raise
        self._number, self.position = self._number + 1, position

    def _write_files(self, table: pa.Table, times: np.ndarray) -> list[str]:
        order = np.argsort(times, kind="stable")
        periods = (
            times[order].astype("datetime64[s]").astype(f"datetime64[{_TIME_UNITS[self._partition_by]}]")
        )
        periods, starts = np.unique(periods, return_index=True)
        file = f"part-{self._number + 1:010}-{uuid.uuid4().hex[:8]}.parquet"
        names = [f"{self._partition_by}={period}/{file}" for period in periods]
        # Closing a file on HDFS is mostly waiting.
        with ThreadPoolExecutor(16) as pool:
            list(
                pool.map(self._write_file, names, (table.take(rows) for rows in np.split(order, starts[1:])))
            )
        return names

    def _write_file(self, name: str, table: pa.Table) -> None:
        content = pa.BufferOutputStream()
        pq.write_table(table, content, compression="zstd")
        draft, path = self._manifests.write_draft(content.getvalue().to_pybytes()), f"{self._root}/{name}"
        self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
        self._fs.mv(draft, path)
        if not self._fs.exists(path):
            # WebHDFS does not say when a rename fails.
            raise OSError(f"{name} could not be put in place")

    def _refuse(self, messages: Sequence[Any], reasons: dict[int, str]) -> None:
        for row, reason in sorted(reasons.items()):
            message, source = messages[row], self._topic.key(messages[row].partition)
            self.counts.malformed += 1
            report_skipped("malformed", self.counts.malformed, f"record {message.offset} of {source}", reason)
            if self._sink:
                self._sink.write(to_dead_letter("malformed", reason, source, message.offset, message.value))
        if self._sink:
            self._sink.flush()


def _is_draft(path: str) -> bool:
    return path.endswith(".draft") and posixpath.dirname(path).endswith("/_manifests")
