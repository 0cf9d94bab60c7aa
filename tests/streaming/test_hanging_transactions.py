"""A broker calls a transaction complete, but has not written its markers to all of the partitions."""

import uuid
from contextlib import contextmanager

import pytest
from kafka import KafkaProducer, TopicPartition
from kafka.producer import transaction_manager
from kafka.structs import OffsetAndMetadata

from monolith_torch.errors import InputError
from monolith_torch.live.topics import create_topics
from monolith_torch.streaming import join
from monolith_torch.streaming.joiner.topics import offsets, topic_join
from scripts.services.kafka import Kafka
from tests.streaming.cases import action, request
from tests.streaming.joiners import group_of, labels, new_topics
from tests.streaming.topics import administer, end_offset, read, send, split

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    """It takes writes to partitions that a transaction has not named, and so leaves them without a marker."""
    settings = {"transaction.partition.verification.enable": "false"}
    kafka = Kafka(tmp_path_factory.mktemp("kafka"), settings=settings)
    kafka.start()
    yield kafka.address
    kafka.stop(kill=True)


@pytest.fixture
def urls(broker, monkeypatch):
    monkeypatch.setattr(offsets, "_STABLE_SECONDS", 1)
    return new_topics(lambda name, _: create_topics(broker, f"{name}-{uuid.uuid4().hex[:8]}")[0])


@contextmanager
def losing_markers(*, of_records):
    """Those of the offsets are always lost."""
    add_offsets = transaction_manager.AddOffsetsToTxnRequest

    def add_other_offsets(group_id, **fields):
        # This name's hash is one more, which leads to another partition of __consumer_offsets.
        return add_offsets(group_id=group_id[:-1] + chr(ord(group_id[-1]) + 1), **fields)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transaction_manager, "AddOffsetsToTxnRequest", add_other_offsets)
        if of_records:
            patch.setattr(
                transaction_manager.TransactionManager,
                "maybe_add_partition_to_transaction",
                lambda manager, partition: manager._partitions_in_transaction.add(partition),
            )
        yield


def join_more(urls, round):
    """Five clicked requests and a dead letter."""
    numbers = range(100 * round, 100 * round + 5)
    send(urls.feature_log, [*(request(f"r{n}", n) for n in numbers), b"{"])
    send(urls.action_log, [action(f"r{n}", n + 1) for n in numbers])
    join(**vars(urls), window=10, drain=True)
    return [(f"r{n}", 1) for n in numbers]


@contextmanager
def stranger(urls):
    """Another producer, whose transaction stays open through the block."""
    settings = {"transactional_id": uuid.uuid4().hex, "transaction_timeout_ms": 600_000}
    with KafkaProducer(bootstrap_servers=split(urls.output)[0], **settings) as producer:
        producer.init_transactions()
        producer.begin_transaction()
        yield producer
        producer.abort_transaction()


def check_stops(urls, reason):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(topic_join, "_MOST_FAILURES", 0)
        with pytest.raises(InputError, match=f"open transaction holds the offsets.*{reason}.*find-hanging"):
            join(**vars(urls), window=10, drain=True)


@pytest.mark.parametrize("is_new", [False, True], ids=["later", "first"])
@pytest.mark.parametrize("examples_hang", [False, True], ids=["examples committed", "examples hang"])
def test_the_joiner_ends_its_own_with_nothing_lost_or_doubled(urls, is_new, examples_hang, caplog):
    expected = [] if is_new else join_more(urls, 0)
    with losing_markers(of_records=examples_hang):
        expected += join_more(urls, 1)
    assert (len(labels(urls)) < len(expected)) == examples_hang
    expected += join_more(urls, 2)
    assert "it was ended" in caplog.text
    assert labels(urls) == expected
    assert len(read(urls.dead_letter)) == len(expected) // 5


def test_it_stops_at_offsets_that_another_producer_holds(urls):
    expected = join_more(urls, 0)
    with stranger(urls) as producer:
        held = {TopicPartition(split(urls.feature_log)[1], 0): OffsetAndMetadata(0)}
        producer.send_offsets_to_transaction(held, group_of(urls))
        check_stops(urls, "belongs to another producer")
    expected += join_more(urls, 1)
    assert labels(urls) == expected


def test_it_stops_while_another_producer_hides_its_last_example(urls, monkeypatch):
    monkeypatch.setattr(offsets, "CONNECT_SECONDS", 1)
    expected = join_more(urls, 0)
    with stranger(urls) as producer:
        producer.send(split(urls.output)[1], b"{}").get()
        with losing_markers(of_records=False):
            expected += join_more(urls, 1)
        check_stops(urls, "another producer has a transaction open")
    expected += join_more(urls, 2)
    assert labels(urls) == expected


def test_it_stops_when_its_last_example_is_gone(urls):
    with losing_markers(of_records=False):
        join_more(urls, 0)
    with administer(urls.output) as admin:
        admin.delete_records({TopicPartition(split(urls.output)[1], 0): end_offset(urls.output)})
    check_stops(urls, "no longer ends with an example")


def test_it_stops_where_examples_hold_no_progress(broker, urls):
    [urls.output] = create_topics(broker, "wider", partitions=2)
    with losing_markers(of_records=False):
        join_more(urls, 0)
    check_stops(urls, "not have the same number of partitions")
