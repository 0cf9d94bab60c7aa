import time

import pytest
from kafka import KafkaAdminClient, KafkaProducer, TopicPartition

from monolith_torch.errors import InputError
from monolith_torch.streaming import dump, join
from tests.streaming import cases
from tests.streaming.cases import action, request
from tests.streaming.joiners import joining, labels, new_topics
from tests.streaming.topics import committed, read, read_messages, send, split
from tests.waiting import wait_until


def test_the_shared_cases(new_topic):
    urls = new_topics(new_topic, 3)
    send(urls.feature_log, cases.records("features"))
    send(urls.action_log, cases.records("actions"))
    counts = join(**vars(urls), window=cases.WINDOW, labels=cases.LABELS, grace="1h", drain=True)
    cases.check(read(urls.output), read(urls.dead_letter))
    assert (counts.examples, counts.malformed, counts.duplicates) == (len(cases.records("examples")), 13, 4)
    assert {message.key for message in read_messages(urls.output)} >= {b"a", b"17"}


@pytest.mark.parametrize("partitions", [2, 3])
def test_an_example_lies_where_any_producer_would_put_its_key(new_topic, partitions):
    urls, records = new_topics(new_topic, 2), [request(f"r{n}") for n in range(30)]
    urls.output, reference = new_topic(partitions=partitions), new_topic(partitions=partitions)
    send(urls.feature_log, records)
    send(reference, records)
    join(**vars(urls), drain=True)
    ours, theirs = ({m.key: m.partition for m in read_messages(url)} for url in (urls.output, reference))
    assert ours == theirs


def test_a_request_leaves_once_both_topics_have_passed_its_window(new_topic):
    urls = new_topics(new_topic)
    send(urls.action_log, [action("a", 1), action("b", 3599)])
    send(urls.feature_log, [request("first", -2), request("a"), request("b", 3599), request("c", 9000)])
    with joining(urls, window="1h", grace=0, idle_timeout="1h") as counts:
        assert wait_until(lambda: labels(urls)) == [("first", 0)]
        send(urls.action_log, [action("b", 3601, "scroll")])
        wait_until(lambda: len(labels(urls)) > 1)
        send(urls.action_log, [action("first", 5)])
        send(urls.feature_log, [request("tardy", -1)])
        wait_until(lambda: len(read(urls.dead_letter)) == 2)
    assert labels(urls) == [("first", 0), ("a", 1)]
    assert [letter["reason"] for letter in read(urls.dead_letter)] == ["late", "late"]
    assert counts.result().late == 2

    join(**vars(urls), window="1h", drain=True)
    assert labels(urls) == [("first", 0), ("a", 1), ("b", 1), ("c", 0)]
    assert len(read(urls.dead_letter)) == 2
    group = f"monolith-join-{split(urls.output)[1]}"
    assert (committed(urls.feature_log, group), committed(urls.action_log, group)) == (5, 4)


def test_with_max_silence_one_live_click_comes_out_with_no_traffic_after_it(new_topic):
    urls = new_topics(new_topic, 2)
    with joining(urls, window=1, max_silence=0.5):
        now = time.time()
        send(urls.action_log, [{"request_id": "a", "timestamp": now, "action": "click"}])
        send(urls.feature_log, [{"request_id": "a", "timestamp": now}])
        [message] = wait_until(lambda: read_messages(urls.output))
    assert labels(urls) == [("a", 1)]
    assert message.timestamp / 1000 > now + 1


def test_an_idle_partition_holds_nothing_back(new_topic):
    urls = new_topics(new_topic, 2)
    send(urls.feature_log, [request(f"r{n}", 100_000 * (n == 20)) for n in range(21)])
    send(urls.action_log, [action("r20", 100_000)])
    with joining(urls, window="1h", idle_timeout=0.2):
        wait_until(lambda: len(labels(urls)) >= 20)
    assert sorted(labels(urls)) == sorted((f"r{n}", 0) for n in range(20))


def test_a_lagging_partition_turns_no_click_into_a_negative(new_topic):
    urls = new_topics(new_topic)
    servers, name = split(urls.action_log)
    send(urls.feature_log, [request("a"), request("b", 1000)])
    # An open transaction keeps the click written but unread, for many times the idle timeout.
    with KafkaProducer(bootstrap_servers=servers, transactional_id=name) as producer:
        producer.init_transactions()
        producer.begin_transaction()
        producer.send(name, cases.to_line(action("a", 1))).get()
        with joining(urls, window=10, idle_timeout=0.05, max_silence=0.05):
            send(urls.feature_log, [b"shows that the joiner is reading"])
            wait_until(lambda: read(urls.dead_letter))
            time.sleep(0.6)
            producer.commit_transaction()
            assert wait_until(lambda: labels(urls))[0] == ("a", 1)


def test_the_rate_may_change_between_runs_and_dead_letters_may_go_to_a_file(new_topic, tmp_path):
    urls = new_topics(new_topic)
    urls.dead_letter = tmp_path / "dead.jsonl"
    for start, rate in (0, 1.0), (1000, 0.25):
        send(urls.feature_log, [b"", *(request(f"r{n}", n) for n in range(start, start + 400))])
        counts = join(**vars(urls), window=10, negative_rate=rate, drain=True)
    rates = [record["negative_rate"] for record in read(urls.output)]
    assert rates == [1.0] * 400 + [0.25] * counts.examples
    assert 70 < counts.examples == 400 - counts.sampled_out < 130
    assert [letter["offset"] for letter in cases.read_lines(urls.dead_letter)] == [0, 401]


def test_offsets_that_retention_removed_are_an_error(new_topic):
    urls = new_topics(new_topic)
    send(urls.feature_log, [request("a")])
    join(**vars(urls), drain=True)
    send(urls.feature_log, [request("b", 1), request("c", 2)])
    servers, name = split(urls.feature_log)
    with KafkaAdminClient(bootstrap_servers=servers) as admin:
        admin.delete_records({TopicPartition(name, 0): 2})
    with pytest.raises(InputError, match=f"offset 1 of {name}/0 .* retention"):
        join(**vars(urls), drain=True)


def test_topics_that_are_not_partitioned_alike_are_refused(new_topic):
    urls = new_topics(new_topic, 2)
    with pytest.raises(InputError, match=r"has 2 partitions and .* has 3"):
        join(**vars(urls) | {"action_log": new_topic(partitions=3)}, drain=True)
    send(urls.feature_log, [cases.to_line(request(f"r{n}")) for n in range(10)])
    with pytest.raises(InputError, match="its key is not its request_id"):
        join(**vars(urls), drain=True)
    assert read(urls.output) == read(urls.dead_letter) == []


def test_dates_as_digits_are_refused_until_their_format_is_named(new_topic, tmp_path):
    urls = new_topics(new_topic)
    send(urls.feature_log, [request(id) | {"timestamp": 2024013110} for id in "ab"])
    send(
        urls.action_log,
        [action("a", 0) | {"timestamp": 2024020109}, action("b", 0) | {"timestamp": 2024020111}],
    )
    with pytest.raises(InputError, match="time_format=%Y%m%d%H"):
        join(**vars(urls), window="1d", drain=True)
    join(**vars(urls), window="1d", time_format="%Y%m%d%H", drain=True)
    assert labels(urls) == [("a", 1), ("b", 0)]
    dump(input=urls.output, output=tmp_path, time_format="%Y%m%d%H", drain=True)
    assert (tmp_path / "date=2024-01-31").is_dir()


@pytest.mark.parametrize("name", ["feature_log", "action_log", "output", "dead_letter"])
def test_a_missing_topic_is_named(new_topic, name):
    urls = vars(new_topics(new_topic))
    urls[name] += "x"
    with pytest.raises(InputError, match=f"{urls[name]}: there is no such topic.*did you mean"):
        join(**urls, drain=True)
