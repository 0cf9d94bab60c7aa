"""Kafka topics: reading, writing, and as a source for training."""

from typing import Any

__all__ = ["KafkaSource"]


def __getattr__(name: str) -> Any:
    # On first use, so that a `kafka://` URL can be parsed without the Kafka client.
    if name == "KafkaSource":
        from monolith_torch.data.kafka.source import KafkaSource

        return KafkaSource
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
