"""Connections to Kafka: the user's settings, the ones our guarantees rest on, and errors that say why."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from monolith_torch.data.kafka.internals import Network, allow_emptied_markers, refusal
from monolith_torch.data.kafka.topic import Topic
from monolith_torch.errors import InputError, TransientError
from monolith_torch.extras import needs_extra

with needs_extra("kafka"):
    from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition, errors
    from kafka.structs import OffsetAndMetadata

logger = logging.getLogger(__name__)

Options = Mapping[str, Any] | None

CONNECT_SECONDS = 10
# The settings under kafka.* that are ours, and not the client's.
REGISTRY_PREFIX, SKIP_UNREADABLE = "schema_registry_", "skip_unreadable"

_DEFAULTS = {
    "batch_size": 256 * 1024,
    "bootstrap_timeout_ms": CONNECT_SECONDS * 1000,
    "client_id": "monolith-torch",
    # Other requests queue behind a fetch that waits for records.
    "fetch_max_wait_ms": 50,
    "linger_ms": 10,
    "metadata_max_age_ms": 30_000,
    "metrics_enabled": False,
    "reconnect_backoff_max_ms": 1000,
    "retry_backoff_ms": 25,
    "session_timeout_ms": 10_000,
}
_FIXED = {
    "acks": -1,
    "allow_auto_create_topics": False,
    "auto_offset_reset": "none",
    "bootstrap_servers": None,
    "enable_auto_commit": False,
    "enable_idempotence": True,
    "isolation_level": "read_committed",
    "kafka_client": None,
    "key_deserializer": None,
    "key_serializer": None,
    "transactional_id": None,
    "value_deserializer": None,
    "value_serializer": None,
}


class BrokerError(InputError):
    """A broker rejected a request, for example for a missing permission or from a fenced producer."""


def connect_consumer(topic: Topic, options: Options, **settings: Any) -> KafkaConsumer:
    """Connect a consumer, which joins no group unless `settings` has a `group_id`."""
    alone = {} if settings.get("group_id") else {"group_id": None, "group_instance_id": None}
    consumer = _connect(KafkaConsumer, topic, options, alone | settings)
    allow_emptied_markers(consumer)
    return consumer


def connect_producer(topic: Topic, options: Options, **settings: Any) -> KafkaProducer:
    return _connect(KafkaProducer, topic, options, settings)


def connect_admin(topic: Topic, options: Options) -> KafkaAdminClient:
    # Its calls take no timeout of their own.
    return _connect(KafkaAdminClient, topic, options, {"request_timeout_ms": CONNECT_SECONDS * 1000})


def group_of(options: Options, default: str) -> str:
    return str((options or {}).get("group_id") or default)


def fetch_offsets(
    ask: Callable[..., Any], partitions: list[TopicPartition], seconds: float = CONNECT_SECONDS
) -> dict[Any, int]:
    """`ask` is a consumer's `beginning_offsets` or `end_offsets`."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        try:
            return ask(partitions, timeout_ms=1000 * left)
        except KeyError:
            # The client's way to say that it knows the leaders of only some of the partitions as yet.
            time.sleep(0.02)
    raise errors.KafkaTimeoutError("a partition has no leader")


def poll(consumer: KafkaConsumer, limit: int, seconds: float) -> dict[TopicPartition, list[Any]]:
    """Poll until there are `limit` messages or `seconds` have passed."""
    polled: dict[TopicPartition, list[Any]] = {}
    deadline, left = time.monotonic() + seconds, seconds
    while limit and left >= 0:
        for partition, messages in consumer.poll(timeout_ms=1000 * left, max_records=limit).items():
            polled.setdefault(partition, []).extend(messages)
            limit -= len(messages)
        left = deadline - time.monotonic()
    return polled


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
    except (InputError, TransientError) as error:
        logger.warning("the offsets of group %s were not updated: %s", group, error)


@contextmanager
def explained(topic: Topic) -> Iterator[None]:
    """Turn the client's errors into one line that names the topic."""
    try:
        yield
    except errors.OffsetOutOfRangeError as error:
        partition, offset = next(iter(error.args[0].items()))
        raise InputError(
            f"offset {offset} of {partition.topic}/{partition.partition} is not on the broker: retention "
            "removed records that were still needed, or the topic was recreated"
        ) from error
    except errors.LogTruncationError as error:
        raise InputError(
            f"{topic}: records that were already read are gone: the topic was deleted and recreated, or a "
            "replica that was behind became the leader"
        ) from error
    except (errors.KafkaError, TimeoutError) as error:
        if cause := refusal(error):
            raise InputError(f"{topic}: {cause}") from error
        if isinstance(error, errors.RetriableError | TimeoutError):
            raise TransientError(f"{topic}: no broker answered ({error})") from error
        raise BrokerError(f"{topic}: {error}") from error


def _connect(client: Any, topic: Topic, options: Options, settings: Mapping[str, Any]) -> Any:
    _check_names(options := options or {})
    # The admin client logs its settings.
    secrets = {name: options[name] for name in options if name.endswith("_password")}
    network = Network(secrets)
    ours = {"bootstrap_servers": list(topic.servers), "kafka_client": network}
    merged = {**_DEFAULTS, **options, **_FIXED, **ours, **settings}
    try:
        return client(**{name: merged[name] for name in (merged.keys() - secrets) & {*client.DEFAULT_CONFIG}})
    except (errors.KafkaError, AssertionError, OSError, RuntimeError, TypeError, ValueError) as error:
        network.close()
        failure = network.last_failure or error
        if cause := refusal(failure):
            raise InputError(f"{topic}: {cause}") from error
        # A certificate's file that cannot be read also fails each connection until the time is up.
        if isinstance(error, errors.RetriableError) and not isinstance(failure, OSError):
            raise TransientError(
                f"{topic}: no broker answered ({failure}); check the address and kafka.security_protocol"
            ) from error
        raise InputError(f"{topic}: a setting under kafka.* is wrong: {failure}") from error


def _check_names(options: Mapping[str, Any]) -> None:
    known = {*KafkaConsumer.DEFAULT_CONFIG, *KafkaProducer.DEFAULT_CONFIG}
    known |= {SKIP_UNREADABLE, f"{REGISTRY_PREFIX}url"}
    for name, value in options.items():
        if name not in known and not name.startswith(REGISTRY_PREFIX):
            hint = "".join(f"; did you mean kafka.{near}?" for near in get_close_matches(name, known, 1))
            raise InputError(f"kafka.{name} is not a setting of kafka-python{hint}")
        if name in _FIXED and value != _FIXED[name]:
            raise InputError(f"kafka.{name} cannot be changed: exactly-once delivery depends on it")
        if name in ("ssl_cafile", "ssl_certfile", "ssl_keyfile") and value and not os.path.isfile(value):
            raise InputError(f"kafka.{name}={value}: there is no such file")
