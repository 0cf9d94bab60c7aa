"""What all the parts of a joiner of topics have in common."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from monolith_torch.data.kafka.admin import TopicDescription
from monolith_torch.data.kafka.client import Options, TopicPartition
from monolith_torch.data.kafka.sink import Sink
from monolith_torch.data.kafka.topic import Topic
from monolith_torch.streaming.joiner.spec import JoinSpec


@dataclass(frozen=True)
class JoinContext:
    # The features and the actions.
    inputs: tuple[Topic, Topic]
    output: Topic
    # A topic on the same brokers is written within the transaction, and a sink just before it.
    dead_letters: Topic | Sink | None
    # Each of those topics, as it was when the joiner started.
    descriptions: Mapping[Topic, TopicDescription]
    group: str
    options: Options
    spec: JoinSpec
    grace: float
    idle_timeout: float
    from_beginning: bool = False
    custom_partitioner: bool = False
    max_silence: float = math.inf

    @property
    def partition_count(self) -> int:
        return self.descriptions[self.inputs[0]].partitions

    @property
    def is_aligned(self) -> bool:
        """Whether the examples of each input partition go to the output partition of the same number."""
        return self.descriptions[self.output].partitions == self.partition_count

    def partitions(self, number: int) -> list[TopicPartition]:
        return [TopicPartition(topic.name, number) for topic in self.inputs]
