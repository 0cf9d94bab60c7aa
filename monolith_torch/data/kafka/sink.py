"""Where JSON records go one at a time: a topic, or a file of JSON Lines."""

import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

from fsspec.compression import compr
from fsspec.utils import infer_compression

from monolith_torch.data.kafka.topic import Topic, is_topic
from monolith_torch.errors import InputError
from monolith_torch.io import Location, StoragePath


class Sink(ABC):
    """Any thread may write. A record is safe once `flush` or `close` has returned."""

    @abstractmethod
    def write(self, record: bytes, key: str | None = None) -> None:
        """Send one JSON object, with no line break in it. Equal keys go to the same partition.

        Raises an error if this record, or one written before it, could not be delivered.
        """

    @abstractmethod
    def flush(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_sink(
    url: Location, options: Mapping[str, Any] | None = None, *, append: bool = True, idempotent: bool = True
) -> Sink:
    """A sink for a topic that exists, with kafka-python's `options`, or for a file.

    An `idempotent` one never repeats a record, but takes no more once the broker has rejected one.
    """
    return _TopicSink(Topic.parse(url), options, idempotent) if is_topic(url) else _FileSink(url, append)


class _TopicSink(Sink):
    # The client's own buffer has no bound.
    _MOST_UNDELIVERED = 50_000

    def __init__(self, topic: Topic, options: Mapping[str, Any] | None, idempotent: bool) -> None:
        from monolith_torch.data.kafka.admin import check_exists
        from monolith_torch.data.kafka.client import connect_producer, explained
        from monolith_torch.data.kafka.internals import close_producer

        check_exists(topic, options)
        self._topic = topic
        self._explained = lambda: explained(topic)
        self._producer = connect_producer(topic, options, enable_idempotence=idempotent)
        self._close_producer = lambda: close_producer(self._producer)
        self._undelivered: deque[Any] = deque()
        self._lock = threading.Lock()
        with self._explained():
            self._producer.partitions_for(topic.name)

    def write(self, record: bytes, key: str | None = None) -> None:
        with self._lock, self._explained():
            self._undelivered.append(self._producer.send(self._topic.name, record, key and key.encode()))
            self._settle(leaving=self._MOST_UNDELIVERED)

    def flush(self) -> None:
        with self._lock, self._explained():
            self._settle(leaving=0)

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._close_producer()

    def _settle(self, leaving: int) -> None:
        while self._undelivered and (self._undelivered[0].is_done or len(self._undelivered) > leaving):
            # The client's own limit does not run while it still waits for its producer id.
            self._undelivered.popleft().get(self._producer.config["delivery_timeout_ms"] / 1000)


class _FileSink(Sink):
    def __init__(self, url: Location, append: bool) -> None:
        path = StoragePath(url)
        if path.name.lower().endswith((".parquet", ".csv", ".tsv")):
            raise InputError(f"{url}: records are written as JSON Lines, so name the file *.jsonl")
        if append and not path.can_grow:
            raise InputError(
                f"{url}: a file in a bucket cannot grow, so a killed job would lose all its records. "
                "Name a topic, or a file on a disk or on HDFS"
            )
        compression = infer_compression(path.name)
        is_torn = append and not compression and _lacks_last_line_end(path)
        self._lock, self._stack = threading.Lock(), ExitStack()
        raw = self._stack.enter_context(path.append(truncate=not append))
        self._file = self._stack.enter_context(compr[compression](raw, mode="w"))
        if is_torn:
            # A killed writer's half line must not swallow the next record.
            self._file.write(b"\n")

    def write(self, record: bytes, key: str | None = None) -> None:
        with self._lock:
            self._file.write(record + b"\n")

    def flush(self) -> None:
        with self._lock:
            self._file.flush()

    def close(self) -> None:
        with self._lock:
            self._stack.close()


def _lacks_last_line_end(path: StoragePath) -> bool:
    if not path.is_file():
        return False
    with path.open_unbuffered() as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
        return file.read(1) not in (b"", b"\n")
