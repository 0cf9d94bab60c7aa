"""Polling for thousands of records at once, with no Python object for any one of them."""

import time
from typing import Any, NamedTuple

import numpy as np

from monolith_torch.data.kafka.client import Options, TopicPartition
from monolith_torch.data.kafka.decoding import SCHEMA_HEADER, Decoder
from monolith_torch.data.kafka.internals import Run, WholeBatch, poll_in_runs
from monolith_torch.data.kafka.json_columns import PackedValues
from monolith_torch.data.kafka.topic import Topic
from monolith_torch.kernels.records.batches import find_values

_RUNS_A_POLL = 8


class DecodedRun(NamedTuple):
    partition: int
    offsets: np.ndarray
    values: PackedValues

    def without(self, start: int, stop: int) -> "DecodedRun":
        first, last = self.offsets.searchsorted([start, stop]).tolist()
        if first == last:
            return self
        data, bounds, reasons = vars(self.values).values()
        left = {
            row - (last - first) * (row >= last): why
            for row, why in reasons.items()
            if not first <= row < last
        }
        offsets, bounds = (np.delete(each, slice(first, last), axis=0) for each in (self.offsets, bounds))
        return DecodedRun(self.partition, offsets, PackedValues(data, bounds, left))


class _Message(NamedTuple):
    """What decoding needs of a record."""

    topic: str
    partition: int
    offset: int
    value: bytes | None
    headers: list[Any]


class RunDecoder(Decoder):
    """Gives a `DecodedRun` in place of many messages, and more than `limit` records if they are there."""

    def connect(self, topic: Topic, options: Options) -> Any:
        poll_in_runs(consumer := super().connect(topic, options))
        return consumer

    def _fetch(self, consumer: Any, limit: int, seconds: float) -> dict[TopicPartition, list[Any]]:
        polled: dict[TopicPartition, list[Any]] = {}
        deadline, left = time.monotonic() + seconds, seconds
        while limit > 0 and left >= 0:
            for partition, runs in consumer.poll(timeout_ms=1000 * left, max_records=_RUNS_A_POLL).items():
                polled.setdefault(partition, []).extend(runs)
                limit -= sum(run.count for run in runs)
            left = deadline - time.monotonic()
        return polled

    def _decode_all(self, messages: list[Any]) -> list[Any]:
        return [_decode_plain(run) or self._decode_each(run) for run in messages]

    def _decode_each(self, run: Run) -> DecodedRun:
        messages = [_Message(run.topic, run.partition, r.offset, r.value, r.headers) for r in run.records()]
        values = PackedValues.of([message.value for message in super()._decode_all(messages)])
        return DecodedRun(run.partition, np.array([message.offset for message in messages], np.int64), values)


def _decode_plain(run: Run) -> DecodedRun | None:
    """None unless the batches are sound, and no record of theirs can be framed for a registry."""
    if not all(isinstance(part, WholeBatch) for part in run.parts):
        return None
    bodies = [part.body for part in run.parts]
    array = np.frombuffer(data := b"".join(bodies), np.uint8)
    headers = np.array([(part.records_count, part.base_offset) for part in run.parts])
    batches = np.column_stack([list(map(len, bodies)), headers])
    rows = np.clip(batches[:, 1], 0, batches[:, 0]).sum()
    offsets, bounds = np.empty(rows, np.int64), np.empty((rows, 2), np.int64)
    is_sound, has_headers = find_values(array, batches, offsets, bounds)
    starts, stops = bounds.T
    if (
        not is_sound
        or not array[starts[stops > starts]].all()
        or (has_headers and SCHEMA_HEADER.encode() in data)
    ):
        return None
    first = np.searchsorted(offsets, run.offset)
    return DecodedRun(run.partition, offsets[first:], PackedValues(data, bounds[first:], {}))
