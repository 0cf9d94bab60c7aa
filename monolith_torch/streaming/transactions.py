"""The transactions of one partition of the join, and the progress that they store with its offsets.

The owners of a partition are numbered, and a transactional id is made of the partition and that number. A new
owner takes its predecessor's id for a moment, which fences it and aborts what it left open, at once and
whatever it believes about the group. It does not keep that id: on noida-db, readers pass over everything
that a producer commits after an abort.
"""

import json
from functools import partial
from typing import Any

from monolith_torch.data.kafka_client import (
    CONNECT_SECONDS,
    UnreachableError,
    close_producer,
    connect_producer,
    explained,
    fetch_offsets,
    list_partitions,
    within,
)
from monolith_torch.data.kafka_topic import Topic
from monolith_torch.errors import InputError
from monolith_torch.extras import needs_extra
from monolith_torch.streaming.plan import Plan
from monolith_torch.streaming.window import Output, Progress

with needs_extra("kafka"):
    from kafka.errors import NodeNotReadyError, ProducerFencedError
    from kafka.net.compat import KafkaNetClient
    from kafka.net.manager import KafkaConnectionManager
    from kafka.net.selector import NetworkSelector
    from kafka.structs import OffsetAndMetadata

_FORMAT = 1
_COMMIT_SECONDS = 30


class Transactor:
    """`found` is the last progress that anyone committed. After any failure, close it and make another."""

    def __init__(self, plan: Plan, number: int, consumer: Any) -> None:
        self._plan = plan
        self._number = number
        self._partitions = plan.partitions(number)
        inputs, outputs = (len(list_partitions(consumer, topic)) for topic in (plan.inputs[0], plan.output))
        self._is_aligned = inputs == outputs
        with explained(plan.output):
            _, previous = self._fetch(consumer)
            if previous:
                close_producer(self._connect(previous))
            # Of several that come this far, the last fences the rest.
            self._owner = previous + 1
            self._producer = self._connect(self._owner)
        try:
            with explained(plan.output):
                self.found, owner = self._fetch(consumer)
                if owner != previous:
                    raise ProducerFencedError
            self.commit(Output(), self.found)
        except BaseException:
            self.close()
            raise

    def commit(self, output: Output, progress: Progress) -> None:
        """If this raises, the next transactor's `found` tells whether the commit took place."""
        if not self._is_cut():
            with explained(self._plan.output):
                within(_COMMIT_SECONDS, lambda: self._transact(output, progress), unless=self._is_cut)
        if self._is_cut():
            raise UnreachableError(f"{self._plan.output}: a connection to a broker was lost")

    def close(self) -> None:
        close_producer(self._producer)

    def _transact(self, output: Output, progress: Progress) -> None:
        producer, plan = self._producer, self._plan
        producer.begin_transaction()
        # Among as many partitions, a request's key leads to this one again, and hashing it is slow.
        send = partial(producer.send, plan.output.name, partition=self._number if self._is_aligned else None)
        sent = [send(example, id.encode()) for id, example in output.examples]
        if isinstance(plan.dead_letters, Topic):
            # With no key, the client also adds partitions to the transaction that it then leaves empty.
            key = str(self._number).encode()
            sent += [producer.send(plan.dead_letters.name, letter, key) for letter in output.dead_letters]
        producer.flush()
        # The commit itself does not always fail when a send has.
        for future in sent:
            future.get()
        producer.send_offsets_to_transaction(self._to_offsets(progress), plan.group)
        if not self._is_cut():
            producer.commit_transaction()

    def _is_cut(self) -> bool:
        """No acknowledgement is trusted across a lost connection: noida-db forgets some as it restarts."""
        return any(connection.closed for connection in list(self._connections))

    def _make_client(self, **settings: Any) -> KafkaNetClient:
        """The producer's usual client, but for showing us its connections and never replacing a lost one."""
        connections: set[Any] = set()
        self._connections = connections

        class Manager(KafkaConnectionManager):
            def get_connection(self, node_id: Any, *arguments: Any, **keywords: Any) -> Any:
                if any(connection.closed for connection in connections):
                    # Records sent again to a restarted noida-db open a transaction that nobody can end.
                    raise NodeNotReadyError(node_id)
                connection = super().get_connection(node_id, *arguments, **keywords)
                if not self.cluster.is_bootstrap(node_id):
                    connections.add(connection)
                return connection

        net = NetworkSelector(**settings)
        return KafkaNetClient(net, Manager(net, **settings))

    def _connect(self, owner: int) -> Any:
        plan, name = self._plan, f"{self._plan.group}-{self._number}-{owner}"
        producer = connect_producer(
            plan.output, plan.options, transactional_id=name, kafka_client=self._make_client
        )
        try:
            within(CONNECT_SECONDS, producer.init_transactions, unless=self._is_cut)
        except BaseException:
            close_producer(producer)
            raise
        return producer

    def _to_offsets(self, progress: Progress) -> dict[Any, OffsetAndMetadata]:
        shared = {"format": _FORMAT, "owner": self._owner, "watermark": progress.watermark}
        return {
            partition: OffsetAndMetadata(needed, json.dumps({**shared, "read": read}))
            for partition, needed, read in zip(self._partitions, progress.needed, progress.read, strict=True)
        }

    def _fetch(self, consumer: Any) -> tuple[Progress, int]:
        """The progress, and the number of the owner that committed it."""
        needed, read, watermark, owner = [], [], Progress.watermark, 0
        beginnings = fetch_offsets(consumer.beginning_offsets, self._partitions, CONNECT_SECONDS)
        for partition in self._partitions:
            found = consumer.committed(partition, metadata=True, timeout_ms=1000 * CONNECT_SECONDS)
            needed.append(found.offset if found else beginnings[partition])
            if not (found and found.metadata):
                # As Kafka's tools set an offset: a place to start afresh.
                read.append(needed[-1])
                continue
            try:
                stored = json.loads(found.metadata)
                if stored["format"] != _FORMAT:
                    raise ValueError
            except (KeyError, TypeError, ValueError):
                group = self._plan.group
                raise InputError(
                    f"the offsets of group {group} are not a joiner's: set kafka.group_id"
                ) from None
            read.append(stored["read"])
            watermark, owner = tuple(stored["watermark"]), stored["owner"]
        return Progress(tuple(needed), tuple(read), watermark), owner
