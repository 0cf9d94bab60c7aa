"""What the brokers know about a topic, asked afresh each time."""

import time
from contextlib import closing
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from monolith_torch.data.kafka.client import CONNECT_SECONDS, Options, connect_admin, explained
from monolith_torch.data.kafka.topic import Topic
from monolith_torch.errors import InputError, TransientError
from monolith_torch.extras import needs_extra

with needs_extra("kafka"):
    from kafka import errors
    from kafka.admin import ConfigResource


@dataclass(frozen=True)
class TopicDescription:
    """A topic that is deleted and made again has a new `id`. Brokers before Kafka 2.8 give none."""

    id: str | None
    partitions: int


class TopicAdmin:
    """An admin client for any topic on the brokers of `topic`."""

    def __init__(self, topic: Topic, options: Options) -> None:
        self._topic = topic
        self._client = connect_admin(topic, options)

    def describe(self, topic: Topic, seconds: float = CONNECT_SECONDS) -> TopicDescription:
        deadline = time.monotonic() + seconds
        while True:
            try:
                return self._describe(topic)
            except TransientError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def cleanup_policy(self, topic: Topic) -> str | None:
        """Return the topic's `cleanup.policy`, or None without the permission to read it."""
        resource = ConfigResource("topic", topic.name, ["cleanup.policy"])
        with explained(topic):
            configs = self._client.describe_configs([resource], config_filter="all")["topic"][topic.name]
        return configs.get("cleanup.policy", {}).get("value")

    def group_offsets(self, group: str) -> dict[Any, Any]:
        """The offset and metadata that `group` has committed in each partition."""
        with explained(self._topic):
            return self._client.list_group_offsets(group)[group]

    def close(self) -> None:
        self._client.close()

    def _describe(self, topic: Topic) -> TopicDescription:
        with explained(topic):
            [found] = self._client.describe_topics([topic.name])
            error = errors.for_code(found["error_code"])
            if error is errors.UnknownTopicOrPartitionError:
                near = get_close_matches(topic.name, self._client.list_topics(), 1)
                hint = "".join(f"; did you mean {name!r}?" for name in near)
                raise InputError(f"{topic}: there is no such topic, or it was deleted{hint}")
            if error is not errors.NoError:
                raise error()
        return TopicDescription(found["topic_id"], len(found["partitions"]))


def check_exists(topic: Topic, options: Options) -> None:
    with closing(TopicAdmin(topic, options)) as admin:
        admin.describe(topic)
