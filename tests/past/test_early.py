"""With `emit=early`, a request counts once, and a revision sees just what its request did."""

import math
import random

import pandas as pd
import pytest

import monolith_torch as mt
from monolith_torch.features import History, Statistic
from tests.past.reference import Replayed, assert_sees, witnessed
from tests.streaming.cases import T, action, request
from tests.streaming.test_early import joined_files

WINDOW, STEP = 60, 60 / 48
FEATURES = mt.Features(
    [
        *("row", "user", "item"),
        History("shown", key="user", of=["row"], length=4, since=False),
        History("clicked", key="user", of=["row"], length=4, given="click", since=False),
        History("labelled", key="user", of=["row", "click"], length=4, since=False),
    ],
    labels=["click"],
    timestamp="timestamp",
    statistics=[
        Statistic("count", key="item", kind="count", boundaries=range(1, 999)),
        Statistic("clicks", key="item", kind="sum", of="click", boundaries=range(1, 999)),
    ],
)


def test_a_sum_of_a_joined_column_that_is_no_label_of_the_model_moves_on(tmp_path):
    requests = [request(f"r{n}", 100 * n, row=n, item=1) for n in range(3)]
    actions = [action("r0", 5), action("r0", 9, "watch", value=7), action("r1", 109, "watch", value=5)]
    path = joined_files(
        tmp_path, (requests, actions), labels=["click", {"name": "watch", "kind": "regression"}]
    )[1]
    watched = Statistic("watched", key="item", kind="sum", of="watch", boundaries=range(1, 99))
    features = mt.Features(["row", "item"], labels=["click"], timestamp="timestamp", statistics=[watched])
    seen = dict(witnessed(features).fit(mt.data.files(path, features=features)).model.seen)
    assert [seen[row]["watched"] for row in range(3)] == [[0], [7], [12]]


@pytest.mark.parametrize("way", ["file", "stream", "file, then stream"])
def test_every_example_sees_each_earlier_request_once(tmp_path, way):
    rng = random.Random(0)
    requests = [
        request(f"r{n}", n / 2 + 0.1, row=n, user=rng.randrange(2), item=rng.randrange(2)) for n in range(300)
    ]
    clicks = {n: T + n / 2 + rng.uniform(0.2, 55) for n in range(300) if rng.random() < 0.4}
    _, path = joined_files(tmp_path, (requests, [action(f"r{n}", at - T) for n, at in clicks.items()]))
    log, trainer = (
        pd.read_json(path, lines=True, convert_dates=False, precise_float=True),
        witnessed(FEATURES, batch_size=7),
    )
    cut = {"file": len(log), "stream": 0}.get(way, 200)
    if cut:
        trainer.fit(mt.data.frame(log[:cut], features=FEATURES), epochs=2)
    if cut < len(log):
        trainer.fit_online(Replayed(log[cut:], FEATURES), drain=True)

    def wanted(row):
        def before(key, known):
            found = [(known(each), each["row"]) for each in requests if each[key] == row[key]]
            return [number for at, number in sorted(found) if at < row["timestamp"]]

        def click_of(each):
            return clicks.get(each["row"], 1e300)

        closed = before("user", lambda each: each["timestamp"] + WINDOW)[-4:]
        return {
            "count": [len(before("item", lambda each: math.ceil(each["timestamp"] / STEP) * STEP))],
            "clicks": [len(before("item", lambda each: math.ceil(click_of(each) / STEP) * STEP))],
            "shown.row": [[n] for n in before("user", lambda each: each["timestamp"])[-4:]],
            "clicked.row": [[n] for n in before("user", click_of)[-4:]],
            "labelled.row": [[n] for n in closed],
            "labelled.click": [[int(n in clicks)] for n in closed],
        }

    assert len(trainer.model.seen) >= len(log) == 300 + len(clicks)
    for number, seen in trainer.model.seen:
        assert_sees(seen, wanted(requests[number]))
