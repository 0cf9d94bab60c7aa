"""What operators and time do to topics and groups: each job goes on rightly, or stops before any harm."""

import json
import time
import zlib
from contextlib import ExitStack

import confluent_kafka
import pytest
from kafka import KafkaConsumer, KafkaProducer, TopicPartition
from kafka.partitioner import Partitioner
from kafka.structs import OffsetAndMetadata

from monolith_torch.data.kafka.sink import open_sink
from monolith_torch.data.kafka_dump import pin_dump
from monolith_torch.errors import InputError, TransientError
from monolith_torch.live.topics import create_topics
from monolith_torch.streaming import dump, join
from tests.streaming.cases import action, request
from tests.streaming.jobs import call
from tests.streaming.joiners import (
    group_of,
    in_a_thread,
    joining,
    labels,
    new_topics,
    partition_of,
    two_joiners,
)
from tests.streaming.tally import check_trained_once, examples, metrics_of, tallying
from tests.streaming.topics import (
    add_partitions,
    administer,
    committed,
    delete,
    describe,
    make_again,
    read,
    send,
    split,
)
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


def requests(numbers):
    return [request(f"r{n}", n) for n in numbers]


def clicks(numbers):
    return [action(f"r{n}", n + 1) for n in numbers]


def all_clicked(numbers):
    return sorted((f"r{n}", 1) for n in numbers)


def test_a_dump_does_not_go_on_in_a_topic_that_was_made_again(new_topic, tmp_path):
    url = new_topic()
    send(url, examples(range(10)))
    dump(input=url, output=tmp_path, drain=True)
    before = pin_dump(tmp_path)
    make_again(url)
    send(url, examples(range(30)))
    with pytest.raises(InputError, match=r"deleted and recreated.*new folder"):
        dump(input=url, output=tmp_path, drain=True)
    assert (pin_dump(tmp_path).files, pin_dump(tmp_path).position) == (before.files, before.position)


@pytest.mark.parametrize("has_dump", [False, True], ids=["its snapshot", "a dump"])
def test_a_trainer_does_not_go_on_from(new_topic, tmp_path, capsys, has_dump):
    url, run_dir = new_topic(), tmp_path / "run"
    settings = tallying(run_dir) | {"schedule": "online", "schedule.stream": url, "schedule.drain": True}
    send(url, examples(range(100)))
    if has_dump:
        dump(input=url, output=tmp_path / "dump", drain=True)
    history = {"data.path": tmp_path / "dump"} if has_dump else {}
    if not has_dump:
        call("train", settings)
    make_again(url)
    send(url, examples(range(100, 300)))
    with pytest.raises(SystemExit):
        call("train", settings | history | {"resume": True})
    assert "deleted and recreated" in capsys.readouterr().err
    call("train", settings | {"resume": "model"})
    assert metrics_of(run_dir)["examples"] == 300
    check_trained_once(run_dir, examples(range(300)))


@pytest.mark.parametrize("change", [delete, make_again])
def test_a_running_dump_job_stops_and_makes_no_topic(new_topic, tmp_path, change):
    url = new_topic()
    send(url, examples(range(3)))
    with (
        pytest.raises(InputError, match="deleted"),
        in_a_thread(dump, input=url, output=tmp_path, interval=0.1) as job,
    ):
        wait_until(lambda: (pinned := pin_dump(tmp_path)) and pinned.files)
        change(url)
        job.exception()
    assert bool(describe(url)) == (change is make_again)


@pytest.mark.parametrize("name", ["feature_log", "action_log", "output"])
def test_a_running_joiner_stops_and_makes_no_topic(new_topic, name):
    urls = new_topics(new_topic)
    with pytest.raises(InputError, match=f"{vars(urls)[name]}.*deleted"), joining(urls) as job:
        wait_until(lambda: committed(urls.action_log, group_of(urls)) is not None)
        delete(vars(urls)[name])
        job.exception()
    assert not describe(vars(urls)[name])


def test_a_sink_makes_no_topic(new_topic):
    url = new_topic()
    sink = open_sink(url, {"request_timeout_ms": 1000, "delivery_timeout_ms": 2000})
    delete(url)
    with pytest.raises(TransientError), sink:
        sink.write(b"{}", "key")
    assert not describe(url)


def test_a_joiner_goes_on_in_a_topic_that_was_made_again_only_when_told(new_topic):
    urls = new_topics(new_topic)
    send(urls.feature_log, requests(range(10)))
    send(urls.action_log, clicks(range(10)))
    join(**vars(urls), drain=True)
    make_again(urls.action_log)
    send(urls.feature_log, requests(range(10, 40)))
    send(urls.action_log, clicks(range(10, 40)))
    with pytest.raises(InputError, match=f"{urls.action_log} was deleted and recreated"):
        join(**vars(urls), drain=True)
    join(**vars(urls), drain=True, from_beginning=True)
    assert sorted(labels(urls)) == all_clicked(range(40))


def test_offsets_outlast_a_quiet_joiner_and_one_whose_offsets_expired_goes_on(start_kafka):
    kafka = start_kafka(settings={"offsets.retention.minutes": 1, "offsets.retention.check.interval.ms": 500})

    def new_topic(name, partitions):
        return create_topics(kafka.address, f"{name}-{partitions}", partitions=partitions)[0]

    quiet, absent = new_topics(new_topic, 1), new_topics(new_topic, 2)
    send(absent.feature_log, requests(range(200)))
    send(absent.action_log, clicks(range(200)))
    with joining(quiet):
        wait_until(lambda: committed(quiet.action_log, group_of(quiet)) == 0)
        # It leaves requests waiting.
        with joining(absent, window=50, idle_timeout="1h"):
            wait_until(lambda: len(labels(absent)) > 100)
        wait_until(lambda: committed(absent.feature_log, group_of(absent)) is None, every=1)
        assert committed(quiet.action_log, group_of(quiet)) == 0
    assert len(labels(absent)) < 200
    join(**vars(absent), window=50, drain=True)
    assert (sorted(labels(absent)), read(absent.dead_letter)) == (all_clicked(range(200)), [])


@pytest.mark.parametrize("why", ["other partitions", "retention", "another writer"])
def test_a_joiner_stops_where_the_output_cannot_tell_how_far_it_was(new_topic, why):
    urls = new_topics(new_topic)
    if why == "other partitions":
        urls.output = new_topic(partitions=2)
    send(urls.feature_log, requests(range(20)))
    join(**vars(urls), drain=True)
    with administer(urls.output) as admin:
        admin.delete_groups([group_of(urls)])
        if why == "retention":
            admin.delete_records({TopicPartition(split(urls.output)[1], 0): 20})
    if why == "another writer":
        send(urls.output, examples([0]))
    before = len(labels(urls))
    with pytest.raises(InputError, match=r"has no offsets.*from_beginning=true"):
        join(**vars(urls), drain=True)
    assert len(labels(urls)) == before
    assert join(**vars(urls), drain=True, from_beginning=True).examples == 20


def grow(urls, total):
    add_partitions(urls.feature_log, total)
    add_partitions(urls.action_log, total)


def test_partitions_added_before_the_join_give_no_wrong_example(new_topic):
    urls = new_topics(new_topic, 2)
    send(urls.feature_log, requests(range(200)))
    grow(urls, 3)
    send(urls.action_log, clicks(range(200)))
    with pytest.raises(InputError, match="partitions were added"):
        join(**vars(urls), drain=True)
    assert labels(urls) == []


@pytest.mark.parametrize("custom_partitioner", [False, True])
def test_partitions_added_under_a_joiner_give_no_wrong_example(new_topic, custom_partitioner):
    urls = new_topics(new_topic, 2)
    settings = {"window": "1h", "custom_partitioner": custom_partitioner}
    send(urls.feature_log, requests(range(200)))

    def has_read_all():
        with KafkaConsumer(bootstrap_servers=split(urls.output)[0], group_id=group_of(urls)) as consumer:
            found = [consumer.committed(TopicPartition(split(urls.feature_log)[1], n), True) for n in (0, 1)]
        return sum(json.loads(each.metadata)["read"] for each in found if each) == 200

    with pytest.raises(InputError, match="from 2 partitions to 3"), joining(urls, **settings) as job:
        wait_until(has_read_all)
        grow(urls, 3)
        send(urls.action_log, clicks(range(200)))
        job.exception()
    with pytest.raises(InputError, match="--reset-offsets"):
        join(**vars(urls), **settings, drain=True)
    assert labels(urls) == []

    # As that tool does.
    with KafkaConsumer(bootstrap_servers=split(urls.output)[0], group_id=group_of(urls)) as consumer:
        both = [
            TopicPartition(split(url)[1], n) for url in (urls.feature_log, urls.action_log) for n in range(3)
        ]
        ends = {each: consumer.end_offsets([each])[each] for each in both}
        consumer.commit({each: OffsetAndMetadata(end, "") for each, end in ends.items()})
    send(urls.feature_log, requests(range(200, 300)))
    send(urls.action_log, clicks(range(200, 300)))
    join(**vars(urls), **settings, drain=True)
    assert sorted(labels(urls)) == all_clicked(range(200, 300))


def test_partitions_may_be_added_once_the_joiner_has_drained(new_topic):
    urls = new_topics(new_topic, 2)
    for total, numbers in (3, range(100)), (4, range(100, 200)):
        send(urls.feature_log, requests(numbers))
        send(urls.action_log, clicks(numbers))
        join(**vars(urls), drain=True)
        grow(urls, total)
    assert sorted(labels(urls)) == all_clicked(range(200))


def send_with_librdkafka(url, records, partitioner):
    servers, name = split(url)
    producer = confluent_kafka.Producer({"bootstrap.servers": servers, "partitioner": partitioner})
    for record in records:
        producer.produce(name, json.dumps(record), record["request_id"])
    assert producer.flush() == 0


@pytest.mark.parametrize("partitioner", ["consistent_random", "murmur2_random", "fnv1a_random"])
def test_each_common_partitioner_is_known(new_topic, partitioner):
    urls = new_topics(new_topic, 3)
    send_with_librdkafka(urls.feature_log, requests(range(200)), partitioner)
    send_with_librdkafka(urls.action_log, clicks(range(200)), partitioner)
    join(**vars(urls), drain=True)
    assert sorted(labels(urls)) == all_clicked(range(200))


def test_partitioners_that_differ_give_no_wrong_example(new_topic):
    urls = new_topics(new_topic, 3)
    send(urls.feature_log, requests(range(200)))
    send_with_librdkafka(urls.action_log, clicks(range(200)), "consistent_random")
    with pytest.raises(InputError, match="partitioners differ"):
        join(**vars(urls), drain=True)
    assert labels(urls) == []


def send_as(client, url, records):
    send(url, records) if client == "Java" else send_with_librdkafka(url, records, "consistent_random")


def placed(client, id):
    return partition_of(id, 2) if client == "Java" else zlib.crc32(id.encode()) % 2


@pytest.mark.parametrize(("usual", "other"), [("Java", "librdkafka"), ("librdkafka", "Java")])
def test_a_partitioner_that_changes_in_a_partition_that_lags_gives_no_wrong_example(new_topic, usual, other):
    urls = new_topics(new_topic, 2)
    servers, name = split(urls.action_log)
    strays = [n for n in range(100, 200) if (placed(usual, f"r{n}"), placed(other, f"r{n}")) == (0, 1)]
    send_as(usual, urls.feature_log, requests(range(300)))
    send_as(usual, urls.action_log, clicks(range(100)))
    with (
        KafkaProducer(bootstrap_servers=servers, transactional_id=name) as blocker,
        pytest.raises(InputError, match="partitioners differ"),
        joining(urls, window=10, idle_timeout="1h") as job,
    ):
        wait_until(lambda: len(labels(urls)) > 50)
        # An open transaction keeps what follows it unread.
        blocker.init_transactions()
        blocker.begin_transaction()
        blocker.send(name, b"", partition=1).get()
        send_as(other, urls.action_log, clicks(strays))
        send_as(usual, urls.action_log, clicks(n for n in range(100, 300) if n not in strays))
        time.sleep(2)
        blocker.abort_transaction()
        job.exception()
    assert [id for id, click in labels(urls) if not click] == []


@pytest.mark.parametrize(("usual", "other"), [("Java", "librdkafka"), ("librdkafka", "Java")])
def test_partitioners_that_differ_between_two_joiners_give_no_wrong_example(new_topic, caplog, usual, other):
    urls = new_topics(new_topic, 2)
    stray = next(n for n in range(99) if placed(usual, f"r{n}") != placed(other, f"r{n}"))
    # Under either partitioner, these are where they belong.
    later = [n for n in range(1000, 1099) if placed(usual, f"r{n}") == placed(other, f"r{n}")]
    with pytest.raises(InputError, match="partitioners differ"), ExitStack() as stack:
        jobs = two_joiners(stack, urls, caplog, window=10, idle_timeout="1h")
        send_as(usual, urls.feature_log, requests([stray, *later]))
        send_as(other, urls.action_log, clicks([stray, *later]))
        wait_until(lambda: any(job.done() for job in jobs) or (f"r{stray}", 0) in labels(urls))
    assert labels(urls) == []


class ByLastDigit(Partitioner):
    def partition(self, topic, key, serialized_key, value, serialized_value, cluster):
        return serialized_key[-1] % 2


def test_a_partitioner_of_the_users_own_must_be_declared(new_topic):
    urls = new_topics(new_topic, 2)
    send(urls.feature_log, requests(range(200)), partitioner=ByLastDigit())
    send(urls.action_log, clicks(range(200)), partitioner=ByLastDigit())
    with pytest.raises(InputError, match="custom_partitioner=true"):
        join(**vars(urls), drain=True)
    join(**vars(urls), drain=True, custom_partitioner=True)
    assert sorted(labels(urls)) == all_clicked(range(200))


@pytest.mark.parametrize("name", ["feature_log", "action_log"])
@pytest.mark.parametrize("policy", ["compact", "compact,delete"])
def test_a_compacted_input_is_refused(new_topic, name, policy):
    urls = vars(new_topics(new_topic)) | {name: new_topic(configs={"cleanup.policy": policy})}
    with pytest.raises(InputError, match=f"{urls[name]} is compacted"):
        join(**urls, drain=True)
