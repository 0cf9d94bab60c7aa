"""A joiner's place in its consumer group, which says which partitions are its own.

The member reads no record, and the lanes fence each other whatever it says. So a rebalance disturbs no lane
that stays, and a wrong belief here costs time but never an example.
"""

import logging
import threading
import time
from contextlib import closing, suppress
from typing import Any

from monolith_torch.data.kafka_client import (
    CONNECT_SECONDS,
    connect_admin,
    connect_consumer,
    explained,
    within,
)
from monolith_torch.errors import InputError
from monolith_torch.extras import needs_extra
from monolith_torch.streaming.plan import Plan

with needs_extra("kafka"):
    from kafka import ConsumerRebalanceListener
    from kafka.admin import MemberToRemove
    from kafka.errors import RetriableError
    from kafka.structs import MemberState

logger = logging.getLogger(__name__)


class Membership(ConsumerRebalanceListener):
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._topic = plan.inputs[0]
        self._numbers: set[int] | None = None
        self._error: Exception | None = None
        self._leaving = threading.Event()
        self._consumer = connect_consumer(
            self._topic, plan.options, group_id=plan.group, auto_offset_reset="latest"
        )
        self._consumer.subscribe([self._topic.name], listener=self)
        # A thread, because the client starts a rebalance over if it ends while nobody is polling.
        self._thread = threading.Thread(target=self._run, name="membership", daemon=True)
        self._thread.start()

    @property
    def numbers(self) -> set[int] | None:
        """Those of our partitions, or None while the group is deciding."""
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
        self._numbers = {partition.partition for partition in self._consumer.assignment()}

    def _run(self) -> None:
        patience, settled_at = self._consumer.config["session_timeout_ms"] / 1000 + 1, time.monotonic()
        try:
            while not self._leaving.is_set():
                with explained(self._topic), suppress(RetriableError):
                    self._consumer.poll(timeout_ms=100 if self.numbers is not None else 1000)
                if self.numbers is not None:
                    settled_at = time.monotonic()
                elif time.monotonic() - settled_at > patience:
                    self._remove_others()
                    settled_at = time.monotonic()
        except Exception as error:
            self._error = error
        finally:
            self._consumer.close(timeout_ms=2000)

    def _remove_others(self) -> None:
        """End a rebalance that has outlasted a session, as it does on noida-db, which waits for the dead.

        A member that is alive only has to join again.
        """
        group, own_id = self._plan.group, self._consumer.group_metadata().member_id
        own_name = self._consumer.config["group_instance_id"]

        def is_own(member: dict[str, Any]) -> bool:
            # A member with a name learns its id only once the rebalance has ended.
            return member["group_instance_id"] == own_name if own_name else member["member_id"] == own_id

        def remove(admin: Any) -> None:
            members = admin.describe_groups([group])[group]["members"]
            if others := [member["member_id"] for member in members if not is_own(member)]:
                admin.remove_group_members(group, [MemberToRemove(member_id=id) for id in others])

        try:
            with closing(connect_admin(self._topic, self._plan.options)) as admin, explained(self._topic):
                within(CONNECT_SECONDS, lambda: remove(admin))
        except InputError as error:
            logger.warning("group %s has not settled: %s", group, error)
