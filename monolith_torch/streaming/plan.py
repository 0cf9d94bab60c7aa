"""What all the parts of a joiner of topics have in common."""

from dataclasses import dataclass

from monolith_torch.data.kafka_client import Options, TopicPartition
from monolith_torch.data.kafka_sink import Sink
from monolith_torch.data.kafka_topic import Topic
from monolith_torch.streaming.rules import Rules


@dataclass(frozen=True)
class Plan:
    # The features and the actions.
    inputs: tuple[Topic, Topic]
    output: Topic
    # A topic on the same brokers is written within the transaction, and a sink just before it.
    dead_letters: Topic | Sink | None
    group: str
    options: Options
    rules: Rules
    grace: float
    idle_timeout: float

    def partitions(self, number: int) -> list[TopicPartition]:
        return [TopicPartition(topic.name, number) for topic in self.inputs]
