"""Two owners of one partition, step by step."""

import math
from contextlib import ExitStack, closing

import pytest
from kafka import KafkaProducer
from kafka.errors import KafkaConnectionError

from monolith_torch.data.kafka.admin import TopicAdmin
from monolith_torch.data.kafka.client import connect_consumer
from monolith_torch.data.kafka.topic import Topic
from monolith_torch.errors import InputError, TransientError
from monolith_torch.streaming.events import Message
from monolith_torch.streaming.joiner.rules import JoinCounts, Rules
from monolith_torch.streaming.joiner.timer_map import Disk, Waiting
from monolith_torch.streaming.joiner.topics.partition_join import Lane
from monolith_torch.streaming.joiner.topics.plan import Plan
from monolith_torch.streaming.joiner.window import FEATURES
from tests.streaming.cases import request, to_line
from tests.streaming.topics import end_offset, read
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def plan(new_topic):
    features, actions, output = topics = [Topic.parse(new_topic()) for _ in range(3)]
    with closing(TopicAdmin(output, None)) as admin:
        found = {topic: admin.describe(topic) for topic in topics}
    return Plan((features, actions), output, None, found, output.name, {}, Rules(10, ("click",)), 0, 0)


@pytest.fixture
def open_lane(plan, tmp_path):
    with ExitStack() as stack:
        consumer = stack.enter_context(connect_consumer(plan.output, None, group_id=plan.group))
        disk = stack.enter_context(closing(Disk(tmp_path)))
        yield lambda totals: stack.enter_context(closing(Lane(plan, 0, consumer, Waiting(disk), totals)))


def join_next(lane):
    offset = lane.join.offsets[FEATURES]
    lane.join.add(FEATURES, [Message(offset, None, to_line(request(offset, offset)))])
    lane.join.close(math.inf, 10)
    lane.commit()


def ids(plan):
    url = str(plan.output)
    wait_until(lambda: end_offset(url, "read_committed") == end_offset(url))
    return [record["request_id"] for record in read(url)]


def test_an_owner_that_was_replaced_commits_nothing_more(plan, open_lane):
    first = open_lane(totals := JoinCounts())
    join_next(first)
    second = open_lane(JoinCounts())
    join_next(second)
    join_next(second)
    with pytest.raises(InputError):
        join_next(first)
    assert not first.reconnect()
    assert (ids(plan), totals.examples) == ([0, 1, 2], 1)


@pytest.mark.parametrize("is_committed", [False, True], ids=["before the commit", "after the commit"])
def test_a_lost_answer_is_settled_without_reading_again(plan, open_lane, monkeypatch, is_committed):
    lane, commit = open_lane(totals := JoinCounts()), KafkaProducer.commit_transaction

    def lose_the_answer(producer):
        if is_committed:
            commit(producer)
        raise KafkaConnectionError

    with monkeypatch.context() as patch, pytest.raises(TransientError):
        patch.setattr(KafkaProducer, "commit_transaction", lose_the_answer)
        join_next(lane)
    assert lane.reconnect()
    join_next(lane)
    assert (ids(plan), totals.examples) == ([0, 1], 2)


def test_a_new_owner_aborts_what_a_dead_one_left_open(plan, open_lane, monkeypatch):
    # Left to the broker, the transaction would outlast this test.
    plan.options["transaction_timeout_ms"] = 900_000
    first = open_lane(JoinCounts())
    with monkeypatch.context() as patch:
        patch.setattr(KafkaProducer, "commit_transaction", lambda producer: None)
        join_next(first)
    second = open_lane(JoinCounts())
    assert (ids(plan), second.join.offsets) == ([], [0, 0])
    join_next(second)
    assert ids(plan) == [0]
