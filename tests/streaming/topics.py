"""Writing and reading topics with the bare client, as a reference that shares no code with the product."""

import json

from kafka import KafkaConsumer, KafkaProducer, TopicPartition


def split(url):
    return url.removeprefix("kafka://").split("/")


def send(url, records, partition=None):
    """A dict is sent as JSON under its request_id, and bytes as they are."""
    servers, topic = split(url)
    with KafkaProducer(bootstrap_servers=servers, linger_ms=5, batch_size=200_000) as producer:
        for record in records:
            if isinstance(record, dict):
                key = str(record.get("request_id", "")).encode() or None
                producer.send(topic, json.dumps(record).encode(), key, partition=partition)
            else:
                producer.send(topic, record, b"raw", partition=partition)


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
    with KafkaConsumer(bootstrap_servers=servers, group_id=group, enable_auto_commit=False) as consumer:
        return consumer.committed(TopicPartition(topic, partition))
