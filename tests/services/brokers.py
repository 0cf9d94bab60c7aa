"""Brokers, started once for each test process that asks for them."""

import os
import uuid

import pytest

from scripts.services.kafka import Kafka, create_topics
from scripts.services.noida import Noida


@pytest.fixture(scope="session")
def apache_kafka(tmp_path_factory):
    """The "host:port" of the broker named by MONOLITH_TEST_KAFKA, or else of our own. It needs Java."""
    if address := os.environ.get("MONOLITH_TEST_KAFKA"):
        yield address
        return
    broker = Kafka(tmp_path_factory.mktemp("kafka"))
    broker.start()
    yield broker.address
    broker.stop(kill=True)


@pytest.fixture(scope="session")
def noida(tmp_path_factory):
    with Noida(tmp_path_factory.mktemp("noida")) as broker:
        yield broker.address


@pytest.fixture
def kafka_broker(request):
    """Apache Kafka for a slow test, and for a quick one the broker that needs only pip."""
    is_real = request.node.get_closest_marker("slow") or os.environ.get("MONOLITH_TEST_KAFKA")
    return request.getfixturevalue("apache_kafka" if is_real else "noida")


@pytest.fixture
def new_topic(kafka_broker):
    """Makes an empty topic with a name of its own, and returns its URL."""

    def create(name="topic", partitions=1, configs=None):
        name = f"{name}-{uuid.uuid4().hex[:8]}"
        return create_topics(kafka_broker, name, partitions=partitions, configs=configs)[0]

    return create
