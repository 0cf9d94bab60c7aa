"""A joiner's place in its consumer group, which says which partitions are its own.

The member reads no record, and the partitions' joins fence each other whatever it says. So a rebalance
disturbs no join that stays, and a wrong belief here costs time but never an example.
"""

import threading
from contextlib import suppress
from typing import Any

from monolith_torch.data.kafka.client import CONNECT_SECONDS, connect_consumer, explained, fetch_offsets
from monolith_torch.errors import TransientError
from monolith_torch.extras import needs_extra
from monolith_torch.streaming.joiner.topics.context import JoinContext

with needs_extra("kafka"):
    from kafka import ConsumerRebalanceListener
    from kafka.structs import MemberState


class GroupMember(ConsumerRebalanceListener):
    def __init__(self, context: JoinContext) -> None:
        self._topic = context.inputs[0]
        self._numbers: set[int] | None = None
        self._error: Exception | None = None
        self._leaving = threading.Event()
        self._consumer = connect_consumer(
            self._topic, context.options, group_id=context.group, auto_offset_reset="latest"
        )
        # Both, since a live group's offsets expire in any topic that it does not subscribe to.
        self._consumer.subscribe([topic.name for topic in context.inputs], listener=self)
        try:
            # A member that joins before it knows the topics gives out none of their partitions.
            fetch_offsets(self._consumer.end_offsets, context.partitions(0))
        except BaseException:
            self._consumer.close()
            raise
        # A thread, because the client starts a rebalance over if it ends while nobody is polling.
        self._thread = threading.Thread(target=self._run, name="membership", daemon=True)
        self._thread.start()

    @property
    def numbers(self) -> set[int] | None:
        """The numbers of this joiner's partitions, or None during a rebalance."""
        if self._error:
            raise self._error
        return self._numbers if self._consumer.group_metadata().state == MemberState.STABLE else None

    def close(self) -> None:
        self._leaving.set()
        self._thread.join(CONNECT_SECONDS)

    def on_partitions_revoked(self, revoked: Any) -> None:
        self._numbers = None

    def on_partitions_assigned(self, assigned: Any) -> None:
        self._consumer.pause(*assigned)
        self._numbers = {
            each.partition for each in self._consumer.assignment() if each.topic == self._topic.name
        }

    def _run(self) -> None:
        try:
            while not self._leaving.is_set():
                with suppress(TransientError), explained(self._topic):
                    self._consumer.poll(timeout_ms=100 if self.numbers is not None else 1000)
        except Exception as error:
            self._error = error
        finally:
            self._consumer.close(timeout_ms=2000)
