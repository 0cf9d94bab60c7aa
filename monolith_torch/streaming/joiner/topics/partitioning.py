"""The checks that each request and its actions lie in partitions of the same number, and stay there."""

import logging
import zlib
from collections.abc import Callable, Iterable, Mapping

from monolith_torch.data.kafka.admin import TopicAdmin
from monolith_torch.errors import InputError
from monolith_torch.extras import needs_extra
from monolith_torch.streaming.joiner.partition_status import PartitionStatus
from monolith_torch.streaming.joiner.topics.context import JoinContext

with needs_extra("kafka"):
    from kafka.partitioner import murmur2

logger = logging.getLogger(__name__)


def _fnv1a(key: bytes) -> int:
    value = 0x811C9DC5
    for byte in key:
        value = (value ^ byte) * 0x01000193 & 0xFFFFFFFF
    return min(value, 2**32 - value)  # as a signed number, without its sign


# Each client takes its hash of the key modulo the number of partitions.
_PARTITIONERS: dict[str, Callable[[bytes], int]] = {
    "Java's": lambda key: murmur2(key) & 0x7FFFFFFF,
    "librdkafka's": zlib.crc32,
    "Sarama's": _fnv1a,
}


class PartitionerCheck:
    """One partitioner, with today's number of partitions, must account for every record of both topics."""

    def __init__(self, partitions: int) -> None:
        self._partitions = partitions
        self._possible = dict(_PARTITIONERS)

    @property
    def possible(self) -> tuple[str, ...]:
        return tuple(self._possible)

    def check(self, source: str, number: int, ids: Iterable[str]) -> None:
        """`ids` are keys that were read from partition `number`, which `source` names."""
        keys, before = [id.encode() for id in ids], self.possible
        self._possible = {
            name: hash_of
            for name, hash_of in self._possible.items()
            if all(hash_of(key) % self._partitions == number for key in keys)
        }
        if not self._possible:
            raise _misplaced(source, before)

    def compare(self, others: Mapping[int, PartitionStatus]) -> None:
        """A request and its stray action may each look right to the joiner that reads only one of them."""
        possible = self.possible
        for number, status in others.items():
            if not (shared := tuple(name for name in possible if name in (status.partitioners or possible))):
                raise _misplaced(f"partition {number}, which another joiner reads,", possible)
            possible = shared


def _misplaced(source: str, partitioners: Iterable[str]) -> InputError:
    return InputError(
        f"{source} has records that {' or '.join(partitioners)} partitioner would put elsewhere, so "
        "requests would miss their actions. Either partitions were added after they were written, or the "
        "producers' partitioners differ (librdkafka needs partitioner=murmur2_random to agree with Java). "
        "If all use one of your own, set custom_partitioner=true"
    )


def check_inputs(context: JoinContext, admin: TopicAdmin) -> None:
    features, actions = context.inputs
    if context.partition_count != (others := context.descriptions[actions].partitions):
        raise InputError(
            f"{features.name} has {context.partition_count} partitions and {actions.name} has {others}: a "
            "request can be joined with its actions only if both topics have the same number of partitions, "
            "and are keyed by request_id"
        )
    for topic in context.inputs:
        if (policy := admin.cleanup_policy(topic)) is None:
            logger.warning(
                "%s must not be compacted, and checking that needs the DescribeConfigs permission", topic
            )
        elif "compact" in policy:
            raise InputError(
                f"{topic} is compacted, so it keeps only the last record of each request_id, and the join "
                "needs them all: set its cleanup.policy to delete"
            )


def check_unchanged(context: JoinContext, admin: TopicAdmin, seconds: float) -> None:
    """That every topic is still the one that the joiner started on."""
    for topic, before in context.descriptions.items():
        now = admin.describe(topic, seconds)
        if before.id and now.id != before.id:
            raise InputError(f"{topic} was deleted and recreated while it was in use")
        if topic in context.inputs and now.partitions != before.partitions:
            raise InputError(
                f"{topic} went from {before.partitions} partitions to {now.partitions}, which moves its "
                "keys: start the joiner again once both inputs have the same number"
            )
