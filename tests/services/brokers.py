"""Brokers, started once for each test process that asks for them."""

import os
import uuid
from contextlib import ExitStack

import pytest

from monolith_torch.live.noida import Noida
from monolith_torch.live.topics import create_topics
from scripts.services.kafka import Kafka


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


def pytest_generate_tests(metafunc):
    """A quick test runs on the broker that needs only pip, and among the slow tests again on Apache Kafka."""
    if "kafka_broker" in metafunc.fixturenames and not metafunc.definition.get_closest_marker("slow"):
        brokers = ["noida", pytest.param("apache_kafka", marks=pytest.mark.slow)]
        metafunc.parametrize("kafka_broker", brokers, indirect=True)


@pytest.fixture
def kafka_broker(request):
    return request.getfixturevalue(getattr(request, "param", "apache_kafka"))


@pytest.fixture
def start_kafka(tmp_path):
    """Starts an Apache Kafka that the test may stop and break."""
    with ExitStack() as stack:

        def start(**arguments):
            stack.callback((kafka := Kafka(tmp_path / "kafka", **arguments)).stop, kill=True)
            kafka.start()
            return kafka

        yield start


@pytest.fixture
def new_topic(kafka_broker):
    """Makes an empty topic with a name of its own, and returns its URL."""

    def create(name="topic", partitions=1, configs=None):
        name = f"{name}-{uuid.uuid4().hex[:8]}"
        return create_topics(kafka_broker, name, partitions=partitions, configs=configs)[0]

    return create
