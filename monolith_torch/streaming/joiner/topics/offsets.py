"""Where a partition's progress is kept: in its group's offsets, and again in a header of its last example.

Brokers forget the offsets of a group that has been empty for a week. The header outlasts them. It also
stands or falls with the examples, where a broker ends a transaction in only some of its partitions.
"""

import dataclasses
import json
import logging
import time
from collections.abc import Iterable
from typing import Any

from monolith_torch.data.kafka.admin import TopicAdmin
from monolith_torch.data.kafka.client import (
    CONNECT_SECONDS,
    BrokerError,
    TopicPartition,
    connect_consumer,
    fetch_offsets,
    poll,
)
from monolith_torch.data.kafka.internals import are_unstable
from monolith_torch.errors import InputError
from monolith_torch.extras import needs_extra
from monolith_torch.streaming.joiner.partition_status import PartitionStatus
from monolith_torch.streaming.joiner.topics.context import JoinContext
from monolith_torch.streaming.joiner.window import JoinProgress

with needs_extra("kafka"):
    from kafka.errors import KafkaTimeoutError
    from kafka.structs import OffsetAndMetadata

logger = logging.getLogger(__name__)

Offsets = dict[TopicPartition, OffsetAndMetadata]

# Format 1 lacks "ids" and "partitions".
_FORMAT = 2
_HEADER = "monolith-join"
# Offsets that an open transaction holds for longer, after its owner was fenced, count as hanging.
_STABLE_SECONDS = 10


class UnstableOffsetsError(BrokerError):
    """The brokers withhold offsets, because a transaction that wrote them is still open."""


def to_offsets(context: JoinContext, number: int, progress: JoinProgress) -> Offsets:
    shared = {
        "format": _FORMAT,
        "watermark": progress.watermark,
        "ids": {topic.name: context.descriptions[topic].id for topic in context.inputs},
        "partitions": context.partition_count,
        "report": dataclasses.asdict(progress.status),
        "early": context.spec.early_settings,
    }
    return {
        partition: OffsetAndMetadata(needed, json.dumps({**shared, "read": read}))
        for partition, needed, read in zip(
            context.partitions(number), progress.needed, progress.read, strict=True
        )
    }


def to_header(context: JoinContext, offsets: Offsets) -> tuple[str, bytes]:
    by_topic = {partition.topic: (found.offset, found.metadata) for partition, found in offsets.items()}
    content = {"group": context.group, "partitions": context.partition_count, "offsets": by_topic}
    return _HEADER, json.dumps(content).encode()


def fetch_progress(context: JoinContext, number: int, consumer: Any) -> JoinProgress:
    """The partition's last committed progress. `consumer` has the group's id. Fence the old owner first."""
    offsets = _committed(consumer, context.partitions(number)) or _without_offsets(context, number, consumer)
    return _to_progress(context, number, consumer, offsets)


def progress_of_output(context: JoinContext, number: int, consumer: Any) -> JoinProgress:
    """The progress in the last committed example's header, ignoring the offsets. For an aligned output."""
    output = TopicPartition(context.output.name, number)
    settings = {"group_id": context.group, "group_instance_id": None, "isolation_level": "read_uncommitted"}
    # This one sees past open transactions: to the true end, and to the offsets from before them.
    with connect_consumer(context.output, context.options, **settings) as impatient:
        end = fetch_offsets(impatient.end_offsets, [output])[output]
        earlier = _committed(impatient, context.partitions(number))
    deadline = time.monotonic() + CONNECT_SECONDS
    while fetch_offsets(consumer.end_offsets, [output])[output] < end:
        if time.monotonic() > deadline:
            raise BrokerError(f"another producer has a transaction open in {context.output.key(number)}")
        time.sleep(0.05)
    last = _last_record(context, output, end)
    if offsets := _from_header(context, number, last):
        return _to_progress(context, number, consumer, offsets)
    if last or fetch_offsets(consumer.beginning_offsets, [output])[output]:
        raise BrokerError(f"{context.output.key(number)} no longer ends with an example of this group")
    # No example was ever committed.
    return _to_progress(context, number, consumer, earlier)


def _to_progress(context: JoinContext, number: int, consumer: Any, offsets: Offsets) -> JoinProgress:
    partitions = context.partitions(number)
    # An offset with no metadata was set by Kafka's tools: a place to start afresh.
    notes = {
        partition: _parse(context, found.metadata) for partition, found in offsets.items() if found.metadata
    }
    watermark = max((tuple(note["watermark"]) for note in notes.values()), default=JoinProgress.watermark)
    beginnings = fetch_offsets(consumer.beginning_offsets, partitions)
    needed, read = [], []
    status = PartitionStatus.from_json(notes.get(partitions[0], {}).get("report"))
    for topic, partition in zip(context.inputs, partitions, strict=True):
        ids = {note.get("ids", {}).get(topic.name) for note in notes.values()} | {
            context.descriptions[topic].id
        }
        is_replaced = len(ids - {None}) > 1 and (partition in notes or partition not in offsets)
        if is_replaced and not context.from_beginning:
            raise InputError(
                f"{topic} was deleted and recreated since group {context.group} last read it, and records "
                "that were waiting in it are gone. Set from_beginning=true once to continue with the new "
                "topic"
            )
        found, note = (None, None) if is_replaced else (offsets.get(partition), notes.get(partition))
        status = status if note else PartitionStatus()
        needed.append(found.offset if found else beginnings[partition])
        read.append(note["read"] if note else needed[-1])
        if note and needed[-1] < read[-1] and note.get("partitions") not in (None, context.partition_count):
            raise InputError(
                f"{topic} went from {note['partitions']} partitions to {context.partition_count} while "
                "requests were waiting, so those can no longer be joined with their actions. To continue "
                f"without them, set the offsets of group {context.group} past the change, with "
                "kafka-consumer-groups --reset-offsets"
            )
        if note and needed[-1] < read[-1] and (early := note.get("early")) != context.spec.early_settings:
            before = f"emit=early {early}" if early else "emit=window"
            raise InputError(
                f"group {context.group} has requests waiting that were joined with {before}, and other "
                "settings would lose, duplicate or mislabel them. Stop the producers and run the join as it "
                "was with drain=true first, or name another output"
            )
    return JoinProgress(tuple(needed), tuple(read), watermark, status)


def fetch_statuses(
    context: JoinContext, numbers: Iterable[int], admin: TopicAdmin
) -> dict[int, PartitionStatus]:
    """The last status that the owner of each partition committed."""
    found = admin.group_offsets(context.group)
    notes = {
        number: getattr(found.get(context.partitions(number)[0]), "metadata", None) for number in numbers
    }
    return {
        number: PartitionStatus.from_json(_parse(context, note).get("report") if note else None)
        for number, note in notes.items()
    }


def _committed(consumer: Any, partitions: list[TopicPartition]) -> Offsets:
    try:
        found = {
            each: consumer.committed(each, metadata=True, timeout_ms=1000 * _STABLE_SECONDS)
            for each in partitions
        }
    except KafkaTimeoutError as error:
        if are_unstable(consumer, partitions):
            raise UnstableOffsetsError("the transaction belongs to another producer") from error
        raise
    return {partition: offset for partition, offset in found.items() if offset}


def _parse(context: JoinContext, metadata: str) -> dict[str, Any]:
    try:
        note = json.loads(metadata)
        is_later = note["format"] > _FORMAT
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"the offsets of group {context.group} are not a joiner's: set kafka.group_id"
        ) from None
    if is_later:
        raise InputError(f"the offsets of group {context.group} were written by a later release")
    return note


def _without_offsets(context: JoinContext, number: int, consumer: Any) -> Offsets:
    """Recover the offsets of a group that has none, from the output. Empty if the joiner is new."""
    numbers = [number] if context.is_aligned else range(context.descriptions[context.output].partitions)
    ends = fetch_offsets(
        consumer.end_offsets, [TopicPartition(context.output.name, each) for each in numbers]
    )
    if not any(ends.values()):
        return {}
    if context.is_aligned:
        if offsets := _from_header(context, number, _last_record(context, *ends.popitem())):
            logger.warning(
                "group %s has no offsets: partition %d continues from its last example", context.group, number
            )
            return offsets
    # Another partition of a new joiner may have begun already. A group's offsets expire together.
    elif any(_committed(consumer, context.partitions(other)) for other in range(context.partition_count)):
        return {}
    if context.from_beginning:
        return {}
    raise InputError(
        f"{context.output} has been written to, but group {context.group} has no offsets. If they have "
        "expired, starting over would duplicate every example: set them with kafka-consumer-groups "
        "--reset-offsets. If those examples came from elsewhere, set from_beginning=true once"
    )


def _from_header(context: JoinContext, number: int, message: Any) -> Offsets:
    content = json.loads(dict(message.headers if message else ()).get(_HEADER, b"{}"))
    if (content.get("group"), content.get("partitions")) != (context.group, context.partition_count):
        return {}
    return {
        partition: OffsetAndMetadata(*content["offsets"][partition.topic])
        for partition in context.partitions(number)
        if partition.topic in content["offsets"]
    }


def _last_record(context: JoinContext, partition: TopicPartition, end: int) -> Any:
    """The last committed one, if retention has left any. Markers and aborted records may follow it."""
    with connect_consumer(context.output, context.options) as consumer:
        beginning, start, last = fetch_offsets(consumer.beginning_offsets, [partition])[partition], end, None
        consumer.assign([partition])
        while last is None and start > beginning:
            start = max(beginning, start - 16 * (end - start + 1))
            consumer.seek(partition, start)
            while (reached := consumer.position(partition, timeout_ms=0)) < end:
                last = [last, *poll(consumer, 10_000, 0.1).get(partition, ())][-1]
                if consumer.position(partition, timeout_ms=0) == reached:
                    # Raises if the broker has gone.
                    fetch_offsets(consumer.end_offsets, [partition])
        return last
