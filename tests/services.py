"""Real services, started once for each test process that asks for them."""

import os
import uuid

import pytest

from scripts.services.broker import Broker, create_topics
from scripts.services.hdfs import Hdfs


@pytest.fixture(scope="session")
def kafka_broker(tmp_path_factory):
    """The "host:port" of a broker: the one named by MONOLITH_TEST_KAFKA, or else our own."""
    if address := os.environ.get("MONOLITH_TEST_KAFKA"):
        yield address
    else:
        with Broker(tmp_path_factory.mktemp("kafka")) as broker:
            yield broker.address


@pytest.fixture
def new_topic(kafka_broker):
    """Makes an empty topic with a name of its own, and returns its URL."""

    def create(name="topic", partitions=1):
        return create_topics(kafka_broker, f"{name}-{uuid.uuid4().hex[:8]}", partitions=partitions)[0]

    return create


@pytest.fixture(scope="session")
def hdfs(tmp_path_factory):
    """An HDFS with `.url` (hdfs://) and `.web_url` (webhdfs://). It needs Java, so mark the test slow."""
    with Hdfs(tmp_path_factory.mktemp("hdfs")) as service:
        yield service
