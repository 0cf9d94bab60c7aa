"""Two owners of one partition, step by step."""

import json
import math
from contextlib import ExitStack, closing

import pytest

from monolith_torch.data.kafka_client import connect_consumer
from monolith_torch.data.kafka_reader import TopicReader
from monolith_torch.data.kafka_topic import Topic
from monolith_torch.data.source import Share
from monolith_torch.errors import InputError
from monolith_torch.streaming.events import Message
from monolith_torch.streaming.lane import Lane
from monolith_torch.streaming.plan import Plan
from monolith_torch.streaming.rules import JoinCounts, Rules
from monolith_torch.streaming.transactions import Transactor
from monolith_torch.streaming.waiting import Disk, Waiting
from monolith_torch.streaming.window import FEATURES
from tests.streaming.cases import request, to_line
from tests.streaming.topics import read


@pytest.fixture
def plan(new_topic):
    features, actions, output = (Topic.parse(new_topic()) for _ in range(3))
    return Plan((features, actions), output, None, output.name, None, Rules(10, ("click",)), 0, 0)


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
    return [record["request_id"] for record in read(str(plan.output))]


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


@pytest.mark.parametrize("checks_that_pass", [1, 2], ids=["before the commit", "after the commit"])
def test_a_cut_connection_is_settled_without_reading_again(plan, open_lane, monkeypatch, checks_that_pass):
    lane, answers = open_lane(totals := JoinCounts()), iter([False] * checks_that_pass)
    with monkeypatch.context() as patch, pytest.raises(InputError):
        patch.setattr("monolith_torch.streaming.transactions.within", lambda seconds, call, unless: call())
        patch.setattr(Transactor, "_is_cut", lambda self: next(answers, True))
        join_next(lane)
    assert ids(plan) == [0] * (checks_that_pass - 1)
    assert lane.reconnect()
    with closing(TopicReader(plan.output, None, {}, Share())) as reader:
        # A reader that has passed the aborted record must still see what follows.
        while not reader.is_drained():
            reader.poll(10, 0.05)
        join_next(lane)
        assert [json.loads(message.value)["request_id"] for message in reader.poll(1, 10)] == [1]
    assert (ids(plan), totals.examples) == ([0, 1], 2)
