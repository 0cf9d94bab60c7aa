"""A topic's committed records, from a position that the caller keeps."""

import logging
import time
from contextlib import ExitStack, closing, suppress
from typing import Any

from monolith_torch.data.kafka.admin import TopicAdmin
from monolith_torch.data.kafka.client import (
    CONNECT_SECONDS,
    Options,
    TopicPartition,
    explained,
    fetch_offsets,
)
from monolith_torch.data.kafka.decoding import Decoder
from monolith_torch.data.kafka.topic import Topic
from monolith_torch.data.source import Position, Share
from monolith_torch.errors import InputError, TransientError

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 5
# Less than it takes to delete a topic, make it again and fill it past our offsets.
_ID_CHECK_SECONDS = 0.2


class TopicReader:
    """Reads the partitions of `share`. One that `position` lacks is read from its beginning.

    Beside an offset under "topic/partition", a position has a 0 under "topic@id". As a key, the topic's id
    passes through whatever merges, sums or stores positions.
    """

    def __init__(
        self,
        topic: Topic,
        options: Options,
        position: Position,
        share: Share,
        decoder: type[Decoder] = Decoder,
    ) -> None:
        self._topic = topic
        self._share = share
        self._start = position
        self._id_keys = {key for key in position if key.startswith(f"{topic.name}@")}
        self._ends: dict[Any, int] = {}
        self._refreshed_at = self._described_at = 0.0
        self._decoder = decoder(options)
        with ExitStack() as stack:
            self._admin = stack.enter_context(closing(TopicAdmin(topic, options)))
            self._consumer = stack.enter_context(self._decoder.connect(topic, options))
            self._refresh(CONNECT_SECONDS)
            self._clients = stack.pop_all()

    def poll(self, limit: int, seconds: float) -> list[Any]:
        """What the decoder makes of `limit` records, or of those that come within `seconds`.

        An absent broker is waited for.
        """
        self._refresh_if_due()
        with explained(self._topic):
            polled = self._decoder.poll(self._consumer, limit, seconds)
        # The client fetches by name, and would read on in a topic that has taken this one's place.
        if polled and time.monotonic() - self._described_at > _ID_CHECK_SECONDS:
            with suppress(TransientError):
                self._count_partitions(0)
        return [message for messages in polled.values() for message in messages]

    @property
    def position(self) -> dict[str, int]:
        """The next offset of each partition, past any transaction markers and aborted records."""
        offsets = {self._topic.key(partition.partition): self._offset(partition) for partition in self._ends}
        return offsets | dict.fromkeys(self._id_keys, 0)

    def lag(self, position: Position) -> int:
        """The records past `position`, which is one that this reader has had."""
        self._refresh_if_due()
        lag = 0
        for partition, end in self._ends.items():
            key = self._topic.key(partition.partition)
            offset = position[key] if key in position else self._offset(partition)
            lag += max(0, max(end, self._consumer.highwater(partition) or 0) - offset)
        return lag

    def is_drained(self) -> bool:
        """Whether the broker, asked now, has no committed record that is still unread."""

        def is_at_end() -> bool:
            return all(self._offset(partition) >= end for partition, end in self._ends.items())

        return is_at_end() and self._try_to_refresh() and is_at_end()

    def close(self) -> None:
        self._clients.close()

    def _offset(self, partition: Any) -> int:
        with explained(self._topic):
            return self._consumer.position(partition, timeout_ms=0)

    def _count_partitions(self, seconds: float) -> int:
        """Count the partitions, and raise if the topic was deleted and created again."""
        try:
            found = self._admin.describe(self._topic, seconds)
        finally:
            self._described_at = time.monotonic()
        if found.id:
            self._id_keys.add(f"{self._topic.name}@{found.id}")
        if len(self._id_keys) > 1:
            raise InputError(
                f"{self._topic} was deleted and recreated, so the offsets read so far mean nothing in it. "
                "To read it from its beginning, give a dump a new folder, and a trainer resume=model"
            )
        return found.partitions

    def _refresh_if_due(self) -> None:
        if time.monotonic() - self._refreshed_at > _REFRESH_SECONDS:
            self._try_to_refresh()

    def _try_to_refresh(self) -> bool:
        try:
            self._refresh(2)
        except TransientError as error:
            logger.warning("%s (still trying)", error)
            return False
        return True

    def _refresh(self, seconds: float) -> None:
        """Learn the end offsets, and take up any partitions that are new."""
        self._refreshed_at = time.monotonic()
        numbers = range(self._share.index, self._count_partitions(seconds), self._share.count)
        if not (partitions := [TopicPartition(self._topic.name, number) for number in numbers]):
            return
        with explained(self._topic):
            ends = fetch_offsets(self._consumer.end_offsets, partitions, seconds)
            if ends.keys() != self._ends.keys():
                beginnings = fetch_offsets(self._consumer.beginning_offsets, partitions, seconds)
                position = {**self._start, **self.position}
                self._consumer.assign(partitions)
                for partition, beginning in beginnings.items():
                    key = self._topic.key(partition.partition)
                    self._consumer.seek(partition, position.get(key, beginning))
        self._ends = ends
