"""Logging scored requests for the joiner to label. An outage of the log never fails a request."""

import logging
import queue
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import orjson

from monolith_torch.data.kafka.records import MOST_ID_CHARACTERS, MOST_SECONDS_AHEAD, Record
from monolith_torch.data.kafka.sink import Sink
from monolith_torch.errors import InputError
from monolith_torch.features.columns.raw import RawColumns, show
from monolith_torch.features.columns.tabulation import tabulate
from monolith_torch.features.columns.times import read_times
from monolith_torch.serving.http.query import Query

logger = logging.getLogger(__name__)

_MOST_WAITING_BYTES = 32 << 20
_LONGEST_CLOSE_SECONDS = 10


class FeatureLog:
    """`add` is called from one thread, and records are written from another."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._waiting: queue.SimpleQueue[tuple[Iterator[Record], int] | None] = queue.SimpleQueue()
        # Each count has one thread that raises it, so none needs a lock.
        self._bytes_added = self._bytes_written = self._refused = self._failed = self.written = 0
        self._writer = threading.Thread(target=self._write_all, name="feature-log", daemon=True)
        self._writer.start()

    @property
    def dropped(self) -> int:
        return self._refused + self._failed

    def add(self, query: Query, time_field: str | None, time_format: str | None = None) -> None:
        """Log the rows that have a `request_id`. `time_field` is where the model's examples have the time."""
        if not (named := query.given("request_id")):
            return
        _check_ids(query, named)
        _check_times(query, time_format)
        if self._bytes_added - self._bytes_written > _MOST_WAITING_BYTES:
            self._refused += len(named)
            self._report(len(named), "the log cannot keep up")
            return
        self._bytes_added += query.size
        self._waiting.put((_stamped(query, time.time(), time_field), query.size))

    def close(self) -> None:
        self._waiting.put(None)
        self._writer.join(_LONGEST_CLOSE_SECONDS)
        if self._writer.is_alive():
            logger.error("The feature log does not answer: its last records are lost.")

    def _write_all(self) -> None:
        for records, size in iter(self._waiting.get, None):
            for record in records:
                with self._counting_failure():
                    self._sink.write(orjson.dumps(record), str(record["request_id"]))
                    self.written += 1
            self._bytes_written += size
            if self._waiting.empty():
                with self._counting_failure():
                    self._sink.flush()
        with self._counting_failure():
            self._sink.close()

    @contextmanager
    def _counting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed += 1
            self._report(1, str(error))

    def _report(self, count: int, reason: str) -> None:
        """Log a warning each time that the number of dropped records doubles."""
        if (total := self.dropped).bit_length() > (total - count).bit_length():
            logger.warning("Features records are dropped, %d so far: %s", total, reason)


def _check_ids(query: Query, ids: Mapping[int, Any]) -> None:
    seen = set()
    for row, id in ids.items():
        if type(id) not in (str, int) or not 0 < len(str(id)) <= MOST_ID_CHARACTERS:
            raise InputError(
                f"{query.path('request_id', row)} must be an integer or text of up to "
                f"{MOST_ID_CHARACTERS} characters, not {show(id)}"
            )
        if str(id) in seen:
            raise InputError(
                f"{query.path('request_id', row)} must identify one impression: give each row its own"
            )
        seen.add(str(id))


def _check_times(query: Query, time_format: str | None) -> None:
    if given := query.given("timestamp"):
        columns = RawColumns(tabulate({"timestamp": list(given.values())}, ["timestamp"], (), {}))
        seconds, faults = read_times(columns, "timestamp", time_format), columns.reasons()
        unusable = ~((seconds >= 0) & (seconds < time.time() + MOST_SECONDS_AHEAD))
        for place in sorted({*faults, *np.flatnonzero(unusable).tolist()}):
            row = list(given)[place]
            raise InputError(
                f"{query.path('timestamp', row)} must be a time from 1970 to a day ahead, "
                f"not {show(given[row])}"
            )


def _stamped(query: Query, now: float, time_field: str | None) -> Iterator[Record]:
    for record in query.records():
        if record.get("request_id") is not None:
            stamp = now if record.get("timestamp") is None else record["timestamp"]
            yield {time_field or "timestamp": stamp, **record, "timestamp": stamp}
