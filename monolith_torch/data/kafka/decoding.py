"""From a topic's bytes to JSON, and the check that a job can read its topic at all."""

import logging
import time
from typing import Any

from monolith_torch.data.kafka.client import (
    REGISTRY_PREFIX,
    SKIP_UNREADABLE,
    Options,
    TopicPartition,
    connect_consumer,
    poll,
)
from monolith_torch.data.kafka.topic import Topic
from monolith_torch.errors import InputError, TransientError

logger = logging.getLogger(__name__)

_UNREADABLE_TO_STOP = 100
_SKIP_ADVICE = f"If such records really are bad, kafka.{SKIP_UNREADABLE}=true skips them"
SCHEMA_HEADER = "__value_schema_id"


class Decoder:
    """Polls a consumer. Records in a Schema Registry's framing come out as JSON, and others as they are."""

    def __init__(self, options: Options) -> None:
        options = options or {}
        self._skips = bool(options.get(SKIP_UNREADABLE))
        self._registry = None
        names = [name for name in options if name.startswith(REGISTRY_PREFIX) and options[name] is not None]
        if names:
            from monolith_torch.data.kafka.registry import Registry

            self._registry = Registry({name.removeprefix(REGISTRY_PREFIX): options[name] for name in names})

    def connect(self, topic: Topic, options: Options) -> Any:
        return connect_consumer(topic, options)

    def poll(self, consumer: Any, limit: int, seconds: float) -> dict[TopicPartition, list[Any]]:
        """Poll and decode. If a registry that answered earlier is down, rewind so a later poll retries."""
        polled = self._fetch(consumer, limit, seconds)
        try:
            return {partition: self._decode_all(messages) for partition, messages in polled.items()}
        except TransientError as error:
            if not (self._registry and self._registry.has_answered):
                raise
            logger.warning("%s (still trying)", error)
            for partition, messages in polled.items():
                consumer.seek(partition, messages[0].offset)
            time.sleep(1)
            return {}

    def _fetch(self, consumer: Any, limit: int, seconds: float) -> dict[TopicPartition, list[Any]]:
        return poll(consumer, limit, seconds)

    def _decode_all(self, messages: list[Any]) -> list[Any]:
        return [self._decode(each) if _is_framed(each) else each for each in messages]

    def _decode(self, message: Any) -> Any:
        if self._registry:
            return message._replace(value=self._registry.to_json(message))
        if self._skips or message.value.startswith(b"{"):
            return message
        # Even among good records: when one producer changes over, all that it sends would be lost.
        raise InputError(
            f"record {message.offset} of {message.topic}/{message.partition} is framed for a Schema "
            f"Registry: name that in kafka.{REGISTRY_PREFIX}url. {_SKIP_ADVICE}"
        )


def _is_framed(message: Any) -> bool:
    """The schema is named in a header, or in front: a zero, and a small positive number in four bytes."""
    if not (value := message.value):
        return False
    if message.headers and any(name == SCHEMA_HEADER for name, _ in message.headers):
        return True
    return not value[0] and len(value) > 5 and 0 < int.from_bytes(value[1:5]) < 1 << 24


class FirstRecords:
    """Detects a topic of which no record can be read, which more likely means a wrong setting.

    The job commits nothing while `are_unreadable`, and stops after many bad records with no good one.
    """

    def __init__(self, topic: Topic, options: Options) -> None:
        self._topic = topic
        self.is_settled = bool((options or {}).get(SKIP_UNREADABLE))
        self._count = 0
        self._reason = ""

    @property
    def are_unreadable(self) -> bool:
        return self._count > 0 and not self.is_settled

    def add(self, count: int, reasons: list[str]) -> None:
        """Record `count` more records, with a reason for each bad one among them."""
        self.is_settled |= count > len(reasons)
        self._count += len(reasons)
        self._reason = self._reason or next(iter(reasons), "")

    def check(self, *, is_last: bool = False) -> None:
        """`is_last` says that the job will read no more."""
        if self.are_unreadable and (is_last or self._count >= _UNREADABLE_TO_STOP):
            raise InputError(
                f"{self._topic}: none of its first records can be used ({self._count:,} read), so nothing "
                f"was committed. Of the first, {self._reason}. {_SKIP_ADVICE}"
            )
