"""A topic's committed records, from a position that the caller keeps."""

import logging
import time
from typing import Any

from monolith_torch.data.kafka_client import (
    CONNECT_SECONDS,
    Options,
    UnreachableError,
    connect_consumer,
    explained,
    fetch_offsets,
    list_partitions,
    poll,
)
from monolith_torch.data.kafka_topic import Topic
from monolith_torch.data.source import Position, Share

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 5


class TopicReader:
    """Reads the partitions of `share`. One that `position` lacks is read from its beginning."""

    def __init__(self, topic: Topic, options: Options, position: Position, share: Share) -> None:
        self._topic = topic
        self._share = share
        self._start = position
        self._ends: dict[Any, int] = {}
        self._refreshed_at = 0.0
        self._consumer = connect_consumer(topic, options, group_id=None, group_instance_id=None)
        try:
            self._refresh(CONNECT_SECONDS)
        except BaseException:
            self.close()
            raise

    def poll(self, limit: int, seconds: float) -> list[Any]:
        """`limit` messages, or those that come within `seconds`. An absent broker is waited for."""
        if time.monotonic() - self._refreshed_at > _REFRESH_SECONDS:
            self._try_to_refresh()
        with explained(self._topic):
            polled = poll(self._consumer, limit, seconds)
        return [message for messages in polled.values() for message in messages]

    @property
    def position(self) -> dict[str, int]:
        """The next offset of each partition, past any transaction markers and aborted records."""
        return {self._topic.key(partition.partition): self._offset(partition) for partition in self._ends}

    @property
    def lag(self) -> int:
        return sum(
            max(0, max(end, self._consumer.highwater(partition) or 0) - self._offset(partition))
            for partition, end in self._ends.items()
        )

    def is_drained(self) -> bool:
        """Whether the broker, asked now, has no committed record that is still unread."""

        def is_at_end() -> bool:
            return all(self._offset(partition) >= end for partition, end in self._ends.items())

        return is_at_end() and self._try_to_refresh() and is_at_end()

    def close(self) -> None:
        self._consumer.close()

    def _offset(self, partition: Any) -> int:
        return self._consumer.position(partition, timeout_ms=0)

    def _try_to_refresh(self) -> bool:
        try:
            self._refresh(2)
        except UnreachableError as error:
            logger.warning("%s (still trying)", error)
            return False
        return True

    def _refresh(self, seconds: float) -> None:
        """Learn the end offsets, and take up any partitions that are new."""
        self._refreshed_at = time.monotonic()
        partitions = list_partitions(self._consumer, self._topic)[self._share.index :: self._share.count]
        if not partitions:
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
