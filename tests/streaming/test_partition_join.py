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
from monolith_torch.streaming.joiner.labeller import Labeller
from monolith_torch.streaming.joiner.messages import FEATURES
from monolith_torch.streaming.joiner.spec import JoinCounts, JoinSpec
from monolith_torch.streaming.joiner.timer_map import SpillStore, TimerMap
from monolith_torch.streaming.joiner.topics.context import JoinContext
from monolith_torch.streaming.joiner.topics.partition_join import PartitionJoin
from tests.streaming.cases import request, to_line
from tests.streaming.topics import end_offset, read
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def context(new_topic):
    features, actions, output = topics = [Topic.parse(new_topic()) for _ in range(3)]
    with closing(TopicAdmin(output, None)) as admin:
        found = {topic: admin.describe(topic) for topic in topics}
    return JoinContext(
        (features, actions), output, None, found, output.name, {}, JoinSpec(10, Labeller("click")), 0, 0
    )


@pytest.fixture
def open_join(context, tmp_path):
    with ExitStack() as stack:
        consumer = stack.enter_context(connect_consumer(context.output, None, group_id=context.group))
        store = stack.enter_context(closing(SpillStore(tmp_path)))
        yield lambda totals: stack.enter_context(
            closing(PartitionJoin(context, 0, consumer, TimerMap(store), totals))
        )


def join_next(join):
    offset = join.window.offsets[FEATURES]
    join.window.add(FEATURES, [Message(offset, None, to_line(request(offset, offset)))])
    join.window.close(math.inf, 10)
    join.commit()


def ids(context):
    url = str(context.output)
    wait_until(lambda: end_offset(url, "read_committed") == end_offset(url))
    return [record["request_id"] for record in read(url)]


def test_an_owner_that_was_replaced_commits_nothing_more(context, open_join):
    first = open_join(totals := JoinCounts())
    join_next(first)
    second = open_join(JoinCounts())
    join_next(second)
    join_next(second)
    with pytest.raises(InputError):
        join_next(first)
    assert not first.reconnect()
    assert (ids(context), totals.examples) == ([0, 1, 2], 1)


@pytest.mark.parametrize("is_committed", [False, True], ids=["before the commit", "after the commit"])
def test_a_lost_answer_is_settled_without_reading_again(context, open_join, monkeypatch, is_committed):
    join, commit = open_join(totals := JoinCounts()), KafkaProducer.commit_transaction

    def lose_the_answer(producer):
        if is_committed:
            commit(producer)
        raise KafkaConnectionError

    with monkeypatch.context() as patch, pytest.raises(TransientError):
        patch.setattr(KafkaProducer, "commit_transaction", lose_the_answer)
        join_next(join)
    assert join.reconnect()
    join_next(join)
    assert (ids(context), totals.examples) == ([0, 1], 2)


def test_a_new_owner_aborts_what_a_dead_one_left_open(context, open_join, monkeypatch):
    # Left to the broker, the transaction would outlast this test.
    context.options["transaction_timeout_ms"] = 900_000
    first = open_join(JoinCounts())
    with monkeypatch.context() as patch:
        patch.setattr(KafkaProducer, "commit_transaction", lambda producer: None)
        join_next(first)
    second = open_join(JoinCounts())
    assert (ids(context), second.window.offsets) == ([], [0, 0])
    join_next(second)
    assert ids(context) == [0]
