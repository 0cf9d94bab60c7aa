"""Writing and reading topics with the bare client, as a reference that shares no code with the product."""

import json
from functools import wraps

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.errors import RetriableError, UnknownBrokerIdError

from monolith_torch.live.topics import create_topics
from tests.waiting import wait_until


def split(url):
    return url.removeprefix("kafka://").split("/")


def offsets(position):
    """Without the topic's id."""
    return {key: offset for key, offset in position.items() if "/" in key}


def patient(ask):
    """Asks again while partitions change leaders, of which the client also tells by a KeyError."""

    @wraps(ask)
    def patiently(*arguments, **keywords):
        def attempt():
            try:
                return [ask(*arguments, **keywords)]
            except (KeyError, RetriableError, UnknownBrokerIdError):
                return None

        return wait_until(attempt)[0]

    return patiently


def send(url, records, partition=None, **settings):
    """A dict is sent as JSON under its request_id, and bytes as they are."""
    servers, topic = split(url)
    with KafkaProducer(bootstrap_servers=servers, linger_ms=5, batch_size=200_000, **settings) as producer:
        sent = []
        for record in records:
            if isinstance(record, dict):
                key, record = str(record.get("request_id", "")).encode() or None, json.dumps(record).encode()
            else:
                key = b"raw"
            sent.append(producer.send(topic, record, key, partition=partition))
        for future in sent:
            future.get()


@patient
def read_messages(url):
    """Everything that is committed."""
    servers, topic = split(url)
    settings = {"isolation_level": "read_committed", "fetch_max_wait_ms": 20, "max_poll_records": 50_000}
    with KafkaConsumer(bootstrap_servers=servers, enable_auto_commit=False, **settings) as consumer:
        partitions = [TopicPartition(topic, number) for number in consumer.partitions_for_topic(topic)]
        consumer.assign(partitions)
        consumer.seek_to_beginning()
        ends, messages = consumer.end_offsets(partitions), []
        while any(consumer.position(partition) < end for partition, end in ends.items()):
            messages += [message for polled in consumer.poll(50).values() for message in polled]
    return messages


def read(url):
    return [json.loads(message.value) for message in read_messages(url)]


@patient
def end_offset(url, isolation="read_uncommitted"):
    """The sum over the partitions: a cheap measure of progress."""
    servers, topic = split(url)
    with KafkaConsumer(
        bootstrap_servers=servers, enable_auto_commit=False, isolation_level=isolation
    ) as consumer:
        partitions = [TopicPartition(topic, number) for number in consumer.partitions_for_topic(topic)]
        return sum(consumer.end_offsets(partitions).values())


def committed(url, group, partition=0):
    servers, topic = split(url)
    settings = {"enable_auto_commit": False, "isolation_level": "read_committed"}
    with KafkaConsumer(bootstrap_servers=servers, group_id=group, **settings) as consumer:
        return consumer.committed(TopicPartition(topic, partition))


def administer(url):
    return KafkaAdminClient(bootstrap_servers=split(url)[0])


@patient
def describe(url):
    """The topic's partitions: none if it does not exist."""
    with administer(url) as admin:
        return admin.describe_topics([split(url)[1]])[0]["partitions"]


def delete(url):
    with administer(url) as admin:
        admin.delete_topics([split(url)[1]])
    wait_until(lambda: not describe(url))


def make_again(url):
    partitions = len(describe(url))
    delete(url)
    create_topics(*split(url), partitions=partitions)


def add_partitions(url, total):
    with administer(url) as admin:
        admin.create_partitions({split(url)[1]: total})
    wait_until(lambda: len(describe(url)) == total)
