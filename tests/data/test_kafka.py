import itertools
import logging
import pickle
import time
from contextlib import closing

import pytest
from kafka import KafkaAdminClient, KafkaProducer, TopicPartition

from monolith_torch.data.kafka.source import KafkaSource
from monolith_torch.data.source import Share
from monolith_torch.errors import InputError, TransientError
from monolith_torch.features import Features
from monolith_torch.live.noida import Noida
from monolith_torch.live.service import free_port
from monolith_torch.live.topics import create_topics
from tests.streaming.topics import committed, end_offset, offsets, send, split
from tests.waiting import wait_until

FEATURES = Features(ids=["user"], labels=["click"])
ALL = Share()


def records(users):
    return [{"request_id": user, "user": user, "click": user % 2} for user in users]


def users(*chunks):
    return [user for chunk in chunks for [user] in chunk.examples["user"].to_pylist()]


def read_to_end(source, batch_size=100, position=None, share=ALL):
    with closing(source.read(batch_size, position or {}, share)) as stream:
        chunks = [next(stream)]
        while chunks[-1].lag:
            chunks.append(next(stream))
    return chunks


def test_any_number_of_workers_go_on_from_a_position_with_nothing_lost_or_doubled(new_topic):
    url = new_topic(partitions=3)
    send(url, records(range(250)))
    source = KafkaSource(url, FEATURES, wait=0.05)
    chunks = read_to_end(source, 20)[:4]
    position = chunks[-1].position
    assert sum(position.values()) == len(users(*chunks)) == 250 - chunks[-1].lag
    assert set(offsets(position)) == {f"{split(url)[1]}/{number}" for number in range(3)}
    for index in range(4):
        chunks += read_to_end(pickle.loads(pickle.dumps(source)), 20, position, Share(index, 4))
    assert sorted(users(*chunks)) == list(range(250))
    assert max(len(chunk.examples) for chunk in chunks) == 20


def test_the_size_of_a_chunk_may_follow_the_examples_given(new_topic):
    send(url := new_topic(), records(range(100)))
    chunks = read_to_end(KafkaSource(url, FEATURES, wait=1), lambda given: min(max(given, 5), 30))
    assert [len(chunk.examples) for chunk in chunks] == [5, 5, 10, 20, 30, 30]


def test_a_slow_topic_gives_partial_batches_and_an_idle_one_empty_chunks(new_topic):
    url = new_topic()
    with closing(KafkaSource(url, FEATURES, wait=0.05).read(1000, {}, ALL)) as stream:
        idle = next(stream)
        send(url, records([7]))
        chunk = next(chunk for chunk in itertools.islice(stream, 500) if len(chunk.examples))
    assert (len(idle.examples), idle.lag, idle.examples.schema) == (0, 0, chunk.examples.schema)
    assert chunk.examples.to_pylist() == [{"user": [7], "click": 1.0, "negative_rate": 1.0}]


def test_only_committed_records_are_read_and_the_position_passes_the_gaps(new_topic):
    url = new_topic()
    servers, name = split(url)
    with KafkaProducer(bootstrap_servers=servers, transactional_id=name) as producer:
        producer.init_transactions()
        for user, end in enumerate([producer.commit_transaction, producer.abort_transaction] * 2):
            producer.begin_transaction()
            producer.send(name, b'{"user": %d, "click": 0}' % user).get()
            end()
    wait_until(lambda: end_offset(url, "read_committed") == 8)
    chunks = read_to_end(KafkaSource(url, FEATURES, wait=0.05))
    assert (users(*chunks), offsets(chunks[-1].position)) == ([0, 2], {f"{name}/0": 8})


def test_malformed_records_are_counted_and_ids_keep_every_bit(new_topic, caplog):
    url = new_topic()
    bad = [b"", None, b"\xff", b"[" * 100_000, b"7", b'{"user": 1', b'"click": 1}', {"user": 1}]
    bad += [{"user": 1, "click": 2}, {"user": [1], "click": 1}, {"user": 1, "click": 1, "negative_rate": 0}]
    good = [
        {"user": 2**64 - 2, "click": 0},
        {"user": "196", "click": True},
        {"user": 2**53 + 1, "click": "1"},
    ]
    send(url, [good[0], *bad, *good[1:]])
    source = KafkaSource(url, FEATURES, wait=0.05)
    assert users(*read_to_end(source)) == [-2, 196, 2**53 + 1]
    assert source.malformed == len(bad)
    assert "/0 offset 1 is malformed: it is not JSON" in caplog.text


def test_what_is_not_json_is_no_example_even_where_labels_may_be_missing(new_topic, caplog):
    url = new_topic()
    send(url, [b"{", {"user": 1, "seconds": 2.5}, b"7", {"user": 2, "seconds": "long"}, {"user": 3}])
    labels = [{"name": "seconds", "kind": "regression"}, {"name": "mispelled"}]
    source = KafkaSource(url, Features(ids=["user"], labels=labels), wait=0.05)
    assert (users(*read_to_end(source)), source.malformed) == ([1, 3], 3)
    assert "the first records have no field 'mispelled'" in caplog.text


def test_a_partition_that_is_added_is_read(new_topic, monkeypatch):
    monkeypatch.setattr("monolith_torch.data.kafka.reader._REFRESH_SECONDS", 0.1)
    url = new_topic()
    servers, name = split(url)
    send(url, records([1]))
    source = KafkaSource(url, FEATURES, options={"metadata_max_age_ms": 100}, wait=0.05)
    with closing(source.read(1, {}, ALL)) as stream, KafkaAdminClient(bootstrap_servers=servers) as admin:
        filled = (chunk for chunk in itertools.islice(stream, 500) if len(chunk.examples))
        assert users(next(filled)) == [1]
        admin.create_partitions({name: 2})
        send(url, records([2]), partition=1)
        assert offsets(next(filled).position) == {f"{name}/0": 1, f"{name}/1": 1}


def test_removed_offsets_are_an_error_but_a_new_reader_starts_at_what_is_left(new_topic):
    url = new_topic()
    servers, name = split(url)
    send(url, records(range(5)))
    with KafkaAdminClient(bootstrap_servers=servers) as admin:
        admin.delete_records({TopicPartition(name, 0): 3})
    source = KafkaSource(url, FEATURES, wait=0.05)
    assert users(*read_to_end(source)) == [3, 4]
    for offset in 2, 6:
        with pytest.raises(InputError, match=f"offset {offset} of {name}/0 is not on the broker"):
            list(itertools.islice(source.read(10, {f"{name}/0": offset}, ALL), 500))


def test_checkpoints_reach_the_group_and_an_absent_broker_does_not_stop_training(tmp_path, caplog):
    with Noida(tmp_path) as broker:
        [url] = create_topics(broker.address, "examples")
        source = KafkaSource(url, FEATURES, options={"group_id": "mine"}, wait=0.05)
        send(url, records([1]))
        with closing(source.read(1, {}, ALL)) as stream:
            filled = (chunk for chunk in itertools.islice(stream, 1000) if len(chunk.examples))
            source.acknowledge({**next(filled).position, "a file's split": 7})
            assert committed(url, "mine") == 1
            broker.stop()
            source.acknowledge({"examples/0": 1})
            assert "group mine were not updated" in caplog.text
            broker.start()
            send(url, records([2]))
            assert users(next(filled)) == [2]


@pytest.mark.parametrize("timeout_ms", [200, pytest.param(None, marks=pytest.mark.slow)])
def test_an_unreachable_broker_is_named_and_no_secret_is(caplog, timeout_ms):
    caplog.set_level(logging.DEBUG)
    url = f"kafka://127.0.0.1:{free_port()}/examples"
    options = {"security_protocol": "SASL_PLAINTEXT", "sasl_mechanism": "PLAIN"}
    options |= {"sasl_plain_username": "me", "sasl_plain_password": "hunter2"}
    started = time.monotonic()
    with pytest.raises(TransientError, match=f"^{url}: no broker answered") as error:
        KafkaSource(
            url, FEATURES, options=options | ({"bootstrap_timeout_ms": timeout_ms} if timeout_ms else {})
        )
    assert time.monotonic() - started < 30
    assert "hunter2" not in caplog.text + str(error.value)


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("kafka://{}/absent", {}, "absent: there is no such topic"),
        ("kafka://{}", {}, "is not a topic's URL"),
        ("kafka://me:hunter2@{}/examples", {}, "takes no credentials"),
        ("kafka://{}/examples", {"sasl_plain_pasword": "hunter2"}, "did you mean kafka.sasl_plain_password"),
        ("kafka://{}/examples", {"isolation_level": "read_uncommitted"}, "cannot be changed"),
        ("kafka://{}/examples", {"ssl_cafile": "absent.pem"}, "absent.pem: there is no such file"),
    ],
)
def test_wrong_urls_and_settings_are_named(kafka_broker, url, options, message):
    with pytest.raises(InputError, match=message) as error:
        KafkaSource(url.format(kafka_broker), FEATURES, options=options)
    assert "hunter2" not in str(error.value)
