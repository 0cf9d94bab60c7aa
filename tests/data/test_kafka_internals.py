"""Each use of kafka-python beyond its public API, against the broker that makes it necessary."""

import itertools
import threading
import time
from contextlib import closing

import pytest
from kafka import KafkaProducer, TopicPartition
from kafka.cluster import ClusterMetadata
from kafka.errors import LogTruncationError
from kafka.net.transport import KafkaSSLTransport

from monolith_torch.data.kafka.client import connect_consumer, connect_producer
from monolith_torch.data.kafka.internals import close_producer
from monolith_torch.data.kafka.reader import TopicReader
from monolith_torch.data.kafka.source import KafkaSource
from monolith_torch.data.kafka.topic import Topic
from monolith_torch.data.source import Share
from monolith_torch.errors import InputError, TransientError
from monolith_torch.features import Features
from monolith_torch.live.noida import Noida
from monolith_torch.live.service import free_port
from monolith_torch.live.topics import create_topics
from monolith_torch.streaming import dump
from scripts.services.kafka import Kafka
from tests.streaming.jobs import call
from tests.streaming.tally import check_trained_once, examples, tallying
from tests.streaming.topics import read, send, split
from tests.waiting import wait_until


def test_sender_force_close_ends_a_producer_whose_broker_has_gone(tmp_path):
    with Noida(tmp_path) as broker:
        [url] = create_topics(broker.address, "log")
        producer = connect_producer(Topic.parse(url), None)
        producer.send("log", b"{}").get()
    undelivered = producer.send("log", b"{}")
    close_producer(producer)
    producer._sender.join()
    assert undelivered.failed()


def test_a_client_that_fails_to_start_leaves_no_thread():
    before = set(threading.enumerate())
    with pytest.raises(TransientError):
        connect_consumer(Topic.parse(f"kafka://127.0.0.1:{free_port()}/a"), {"bootstrap_timeout_ms": 50})
    assert wait_until(lambda: set(threading.enumerate()) <= before)


def test_get_connection_waits_for_a_leader_that_is_not_among_the_brokers(new_topic, monkeypatch):
    url, update = new_topic(), ClusterMetadata.update_metadata
    send(url, examples(range(10)))

    def as_a_broker_is_fenced(cluster, metadata):
        for topic in metadata.topics:
            topic.partitions[0].leader_id = 7
        return update(cluster, metadata)

    with closing(TopicReader(Topic.parse(url), None, {}, Share())) as reader:
        monkeypatch.setattr(ClusterMetadata, "update_metadata", as_a_broker_is_fenced)
        cluster = reader._consumer._manager.cluster
        cluster.request_update()
        wait_until(lambda: cluster.leader_for_partition(TopicPartition(split(url)[1], 0)) == 7)
        assert reader.poll(10, 0.2) == []
        monkeypatch.setattr(ClusterMetadata, "update_metadata", update)
        assert [message.offset for message in reader.poll(10, 60)] == list(range(10))


@pytest.mark.parametrize("asked", [lambda reader: reader.position, lambda reader: reader.lag({})])
def test_a_truncation_is_explained_whichever_call_hears_of_it(new_topic, asked):
    with closing(TopicReader(Topic.parse(new_topic()), None, {}, Share())) as reader:
        # The client finds it out on a thread of its own, and tells the next caller.
        reader._consumer._fetcher._cached_log_truncation = LogTruncationError({})
        with pytest.raises(InputError, match="deleted and recreated"):
            asked(reader)


@pytest.mark.slow
def test_fetcher_partition_records_pass_a_marker_that_compaction_has_emptied(start_kafka, tmp_path):
    kafka = start_kafka(settings={"log.cleaner.backoff.ms": 100})
    eager = {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": "0", "delete.retention.ms": "0"}
    [url] = create_topics(kafka.address, "examples", configs=eager | {"segment.ms": "100"})
    # The marker that a takeover writes is the last word of its producer, so its batch is kept.
    for _ in range(2):
        with KafkaProducer(bootstrap_servers=kafka.address, transactional_id="writer") as producer:
            producer.init_transactions()
            if not _:
                producer.begin_transaction()
                producer.send("examples", b"{}", b"aborted").get()
    numbers = itertools.count()

    def is_emptied():
        send(url, examples([next(numbers)]))
        try:
            read(url)
        except RuntimeError as error:
            return "StopIteration" in str(error)

    wait_until(is_emptied, every=0.2)
    count, source = next(numbers), KafkaSource(url, Features(ids=["request_id"], labels=["click"]))
    assert dump(input=url, output=tmp_path / "dump", drain=True).records == count
    with closing(source.read(1000, {}, Share())) as stream:
        while count:
            count -= len(next(stream).examples)
            assert count >= 0 and not source.malformed


@pytest.mark.slow
def test_await_ready_lets_a_transaction_outlast_its_coordinator(start_kafka):
    kafka = start_kafka()
    [url] = create_topics(kafka.address, "examples")
    with connect_producer(Topic.parse(url), None, transactional_id="writer") as producer:
        producer.init_transactions()
        producer.partitions_for("examples")
        kafka.stop(kill=True)
        producer.begin_transaction()
        sent = producer.send("examples", b"{}")
        kafka.start()
        sent.get(100)
        producer.commit_transaction()
    assert read(url) == [{}]


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    kafka = Kafka(tmp_path_factory.mktemp("secure"), users={"me": "hunter2"})
    kafka.start()
    yield kafka
    kafka.stop(kill=True)


def login(kafka):
    return {
        "security_protocol": "SASL_SSL",
        "sasl_mechanism": "PLAIN",
        "sasl_plain_username": "me",
        "sasl_plain_password": "hunter2",
        "ssl_cafile": str(kafka.certificate),
    }


@pytest.mark.slow
def test_every_job_runs_over_sasl_and_tls(secure, tmp_path):
    names = ("feature_log", "action_log", "output")
    features, actions, output = create_topics(secure.address, *names, partitions=2)
    urls = {name: f"kafka://{secure.secure_address}/{name}" for name in names}
    kafka = {f"kafka.{name}": value for name, value in login(secure).items()}
    logs = {name: urls[name] for name in names[:2]}
    call("simulate", {"data": "synthetic", "data.rows": 300, **logs, **kafka})
    call("join", {**urls, "drain": True, **kafka})
    call("dump", {"input": urls["output"], "output": tmp_path / "dump", "drain": True, **kafka})
    online = {"schedule": "online", "schedule.stream": urls["output"], "schedule.drain": True}
    call("train", tallying(tmp_path / "run") | online | kafka)
    clicked, records = {record["request_id"] for record in read(actions)}, read(features)
    assert len(records) == len(read(output)) == 300
    check_trained_once(tmp_path / "run", records, [record["request_id"] in clicked for record in records])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrong", "kind", "message"),
    [
        ({"sasl_plain_password": "hunter3"}, InputError, "refused the login.*Invalid username or password"),
        ({"sasl_mechanism": "SCRAM-SHA-256"}, InputError, "refused the login.*UnsupportedSaslMechanism"),
        ({"ssl_cafile": None}, InputError, "TLS failed.*certificate verify failed"),
        ({"ssl_cafile": __file__}, InputError, r"a setting under kafka\.\* is wrong.*CERTIFICATE"),
        ({"security_protocol": "PLAINTEXT"}, TransientError, r"check .* kafka\.security_protocol"),
        ({"security_protocol": "SSL"}, TransientError, r"check .* kafka\.security_protocol"),
    ],
)
def test_connection_manager_tells_why_a_connection_was_refused(secure, tmp_path, wrong, kind, message):
    # A wrong protocol shows only when the time is up. A refusal ends the wait, however busy the broker is.
    is_refusal = message.startswith(("refused", "TLS"))
    options = login(secure) | wrong | {"bootstrap_timeout_ms": 60_000 if is_refusal else 5000}
    with pytest.raises(kind, match=message) as error:
        dump(input=f"kafka://{secure.secure_address}/examples", output=tmp_path, kafka=options)
    assert "hunter" not in str(error.value)


@pytest.mark.slow
def test_sock_recv_keeps_a_refusal_that_comes_with_the_connections_end(secure, monkeypatch):
    receive = KafkaSSLTransport._sock_recv
    monkeypatch.setattr(KafkaSSLTransport, "_sock_recv", lambda self: time.sleep(0.3) or receive(self))
    options = login(secure) | {"sasl_plain_password": "hunter3", "bootstrap_timeout_ms": 60_000}
    with pytest.raises(InputError, match="Invalid username or password"):
        connect_consumer(Topic.parse(f"kafka://{secure.secure_address}/examples"), options)
