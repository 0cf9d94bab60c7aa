"""Connections to Kafka: the user's settings, the ones our guarantees rest on, and errors that say why."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from typing import Any, TypeVar

from monolith_torch.data.kafka_topic import Topic
from monolith_torch.errors import InputError
from monolith_torch.extras import needs_extra

with needs_extra("kafka"):
    from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
    from kafka.errors import KafkaConnectionError, KafkaError, KafkaTimeoutError, OffsetOutOfRangeError
    from kafka.structs import OffsetAndMetadata

logger = logging.getLogger(__name__)

Options = Mapping[str, Any] | None
T = TypeVar("T")

CONNECT_SECONDS = 10

_DEFAULTS = {
    "allow_auto_create_topics": False,
    "batch_size": 256 * 1024,
    "bootstrap_timeout_ms": CONNECT_SECONDS * 1000,
    "client_id": "monolith-torch",
    # Other requests queue behind a fetch that waits for records.
    "fetch_max_wait_ms": 50,
    "linger_ms": 10,
    "metadata_max_age_ms": 30_000,
    "metrics_enabled": False,
    # noida-db answers a fetch with all that the partitions hold, whatever limit it is given.
    "receive_message_max_bytes": 1_000_000_000,
    "reconnect_backoff_max_ms": 1000,
    "retry_backoff_ms": 25,
    "session_timeout_ms": 10_000,
}
_FIXED = {
    "acks": -1,
    "auto_offset_reset": "none",
    "bootstrap_servers": None,
    "enable_auto_commit": False,
    "enable_idempotence": True,
    "isolation_level": "read_committed",
    "key_deserializer": None,
    "key_serializer": None,
    "transactional_id": None,
    "value_deserializer": None,
    "value_serializer": None,
}


class UnreachableError(InputError):
    """No broker answered in time."""


def connect_consumer(topic: Topic, options: Options, **settings: Any) -> KafkaConsumer:
    return _connect(KafkaConsumer, topic, options, settings)


def connect_producer(topic: Topic, options: Options, **settings: Any) -> KafkaProducer:
    return _connect(KafkaProducer, topic, options, settings)


def connect_admin(topic: Topic, options: Options) -> KafkaAdminClient:
    return _connect(KafkaAdminClient, topic, options, {})


def close_producer(producer: KafkaProducer) -> None:
    """Give up on whatever is undelivered."""
    # `close` alone waits for those records, and after a timeout leaves its thread retrying them for ever.
    producer._sender.force_close()
    with suppress(KafkaError):
        producer.close(timeout=1)


def group_of(options: Options, default: str) -> str:
    return str((options or {}).get("group_id") or default)


def count_partitions(topic: Topic, options: Options) -> int:
    """Also the check that the broker answers and has the topic."""
    with connect_consumer(topic, options, group_id=None, group_instance_id=None) as consumer:
        return len(list_partitions(consumer, topic))


def list_partitions(consumer: KafkaConsumer, topic: Topic) -> list[TopicPartition]:
    with explained(topic):
        numbers = within(CONNECT_SECONDS, lambda: consumer.partitions_for_topic(topic.name))
        if not numbers:
            names = within(CONNECT_SECONDS, consumer.topics)
            hint = "".join(f"; did you mean {name!r}?" for name in get_close_matches(topic.name, names, 1))
            raise InputError(f"{topic}: there is no such topic, or no right to see it{hint}")
    return [TopicPartition(topic.name, number) for number in sorted(numbers)]


def fetch_offsets(
    ask: Callable[..., Any], partitions: list[TopicPartition], seconds: float
) -> dict[Any, int]:
    """`ask` is a consumer's `beginning_offsets` or `end_offsets`."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        try:
            return ask(partitions, timeout_ms=1000 * left)
        except KeyError:
            # The client's way to say that it knows the leaders of only some of the partitions as yet.
            time.sleep(0.02)
    raise KafkaTimeoutError("a partition has no leader")


def poll(consumer: KafkaConsumer, limit: int, seconds: float) -> dict[TopicPartition, list[Any]]:
    """`limit` messages, or those that come within `seconds`."""
    polled: dict[TopicPartition, list[Any]] = {}
    deadline = time.monotonic() + seconds
    while True:
        # The client's own wait spins where a broker answers an empty fetch at once, as noida-db does.
        found = consumer.poll(timeout_ms=0, max_records=limit)
        for partition, messages in found.items():
            polled.setdefault(partition, []).extend(messages)
            limit -= len(messages)
        if not limit or time.monotonic() >= deadline:
            return polled
        if not found:
            time.sleep(0.01)


def commit_position(topic: Topic, options: Options, group: str, position: Mapping[str, int]) -> None:
    """Show `position` to the tools that watch a group's lag. Nothing reads it back, so it may fail."""
    quickly = {"group_id": group, "group_instance_id": None, "bootstrap_timeout_ms": 2000}
    offsets = {
        TopicPartition(topic.name, int(key.rpartition("/")[2])): OffsetAndMetadata(offset)
        for key, offset in position.items()
        if key.rpartition("/")[0] == topic.name
    }
    try:
        if offsets:
            with connect_consumer(topic, options, **quickly) as consumer, explained(topic):
                consumer.commit(offsets, timeout_ms=2000)
    except InputError as error:
        logger.warning("the offsets of group %s were not updated: %s", group, error)


@contextmanager
def explained(topic: Topic) -> Iterator[None]:
    """Turn the client's errors into one line that names the topic."""
    try:
        yield
    except OffsetOutOfRangeError as error:
        partition, offset = next(iter(error.args[0].items()))
        raise InputError(
            f"offset {offset} of {partition.topic}/{partition.partition} is not on the broker: retention "
            "removed records that were still needed, or the topic was made anew"
        ) from error
    except (KafkaTimeoutError, KafkaConnectionError) as error:
        raise UnreachableError(
            f"{topic}: no broker answered; check the address and the security settings under kafka.*"
        ) from error
    except KafkaError as error:
        raise InputError(f"{topic}: {error}") from error


def within(seconds: float, call: Callable[[], T], unless: Callable[[], bool] = bool) -> T:
    """Put a time limit on one of the client's calls that have none. A late call is left behind.

    The wait also ends once `unless` returns True.
    """
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    deadline = time.monotonic() + seconds
    while not wait([result], timeout=0.1).done:
        if unless() or time.monotonic() > deadline:
            raise KafkaTimeoutError("no answer")
    return result.result()


def _connect(client: Any, topic: Topic, options: Options, settings: Mapping[str, Any]) -> Any:
    options = options or {}
    known = KafkaConsumer.DEFAULT_CONFIG.keys() | KafkaProducer.DEFAULT_CONFIG.keys()
    for name, value in options.items():
        if name not in known:
            hint = "".join(f"; did you mean kafka.{near}?" for near in get_close_matches(name, known, 1))
            raise InputError(f"kafka.{name} is not a setting of kafka-python{hint}")
        if name in _FIXED and value != _FIXED[name]:
            raise InputError(f"kafka.{name} cannot be changed: exactly-once delivery depends on it")
    merged = {**_DEFAULTS, **options, **_FIXED, "bootstrap_servers": list(topic.servers), **settings}
    accepted = {name: merged[name] for name in merged.keys() & client.DEFAULT_CONFIG}
    try:
        with explained(topic):
            return client(**accepted)
    except InputError:
        raise
    except (AssertionError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{topic}: a setting under kafka.* is wrong: {error}") from error
