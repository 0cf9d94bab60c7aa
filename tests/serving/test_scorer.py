"""Requests that wait together get the answers, the errors and the counts that each would get alone."""

import asyncio
import ctypes
import gc
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch

import monolith_torch as mt
from monolith_torch.data.kafka.sink import open_sink
from monolith_torch.features import Bag, Buckets, Cross, Id, Label, Number, Sequence, Statistic, Vector
from monolith_torch.serving.http.feature_log import FeatureLog
from monolith_torch.serving.http.limits import RequestLimits
from monolith_torch.serving.http.query import Query
from monolith_torch.serving.http.scorer import Scorer
from monolith_torch.serving.replica.follower import Follower
from monolith_torch.serving.replica.served_replica import ServedReplica
from monolith_torch.table.change import Shard
from tests.serving.runs import FEATURES, clicks, new_model, new_trainer

LIMITS = RequestLimits(1 << 20, 300)
ROW = {"user": 7, "item": 50, "tags": [1, 2], "price": 3.0}
# Each field comes in several types, and ids recur from one request to the next.
GOOD = [
    {"inputs": {"user": 7, "item": list(range(150, 250)), "tags": [[1, 2, 77]], "price": 9.5}},
    {"instances": [ROW, ROW | {"user": "new", "tags": None, "price": 2}, ROW | {"tags": "3|4| 3"}]},
    {"inputs": {"user": ["7", "new"], "item": [[50], [3.0]], "tags": "1|x", "price": [None, "4.5"]}},
    {"instances": [dict.fromkeys(ROW), ROW | {"user": 2**64 - 1, "item": True, "price": False}]},
    {"inputs": ROW | {"tags": [[]], "unread": [1, 2, 3]}},
    {"instances": [ROW | {"user": {"b64": "/w=="}, "price": 1e-7}]},
]
BAD = [
    "no object",
    {"instances": [ROW, {"user": 7}]},
    {"instances": [ROW | {"price": "cheap"}, ROW]},
    {"instances": [ROW, ROW | {"user": 1.5}]},
    {"inputs": ROW | {"tags": [[[1]]]}},
    {"inputs": ROW | {"price": 1e300}},
    {"instances": [ROW] * 301},
]


class Centered(mt.models.DeepFM):
    def forward(self, batch):
        logits = super().forward(batch)
        return logits - logits.mean()


class ShareOfClicks(mt.tasks.Binary):
    kind = "share_of_clicks"

    def predict(self, outputs):
        return outputs[:, 0].softmax(dim=0)


@dataclass(frozen=True)
class AboveLeast(Number):
    def encode(self, columns):
        values = super().encode(columns)
        return values - values.min(initial=np.inf)


def replica_of(run_dir):
    Follower(run_dir, replica := ServedReplica(str(run_dir), None, trust=True), Shard()).refresh()
    return replica


def ask(replica, requests, log=None):
    """All wait before the first is scored. Returns the outcomes, and the rows of each call of the model."""

    async def at_once():
        scorer = Scorer(replica, log, LIMITS)
        answers = [scorer.score(json.dumps(each).encode(), lambda _: None) for each in requests]
        return await asyncio.gather(*answers, return_exceptions=True)

    calls = []
    with replica.loaded.predictor.model.register_forward_pre_hook(
        lambda _, given: calls.append(len(given[0]))
    ):
        return asyncio.run(at_once()), calls


def check_as_alone(run_dir, requests, tolerance=1e-6):
    shared, lone = replica_of(run_dir), replica_of(run_dir)
    outcomes, calls = ask(shared, requests)
    for request, outcome in zip(requests, outcomes, strict=True):
        (expected,), _ = ask(lone, [request])
        if isinstance(expected, Exception):
            assert repr(outcome) == repr(expected)
        else:
            (name, scores), *rest = expected.items()
            np.testing.assert_allclose(outcome.pop(name), scores, rtol=0, atol=tolerance)
            assert outcome == dict(rest)
    assert shared.ids_by_table() == lone.ids_by_table()
    return [isinstance(outcome, Exception) for outcome in outcomes], calls


@pytest.mark.parametrize("name", sorted(set(mt.models.__all__) - {"Model", "SASRec", "TwoTower"}))
def test_a_built_in_model_is_called_once_for_all(tmp_path, name):
    model = getattr(mt.models, name)(FEATURES)
    new_trainer(tmp_path, model, sync_every=None).fit(clicks(0))
    assert check_as_alone(tmp_path, GOOD) == ([False] * len(GOOD), [111])


def test_histories_and_statistics_are_shared_whichever_requests_bring_their_own(tmp_path):
    features = FEATURES.plus(statistics=[Statistic("due", key="item", kind="since")])
    new_trainer(tmp_path, mt.models.DIN(features), sync_every=None).fit(clicks(0))
    row = {"user": 1, "item": 2, "tags": [1], "price": 1}
    bodies = [
        {"instances": [row | more]} for more in ({}, {"time": 1.7e9 + 30}, {"recent": {"item": [3, 4]}})
    ]
    assert check_as_alone(tmp_path, bodies) == ([False] * 3, [3])


def test_each_kind_of_feature_and_table_is_shared(tmp_path):
    ids = [
        *FEATURES.ids,
        Id("seller", column="user", table="item"),
        Sequence("last", column="tags", length=2, table="item"),
        Cross("pair", ("user", "tags")),
        Buckets("band", column="price", boundaries=(1, 5)),
    ]
    label = Label("click", kind="multiclass", classes=[0, 1])
    features = mt.Features(ids, [*FEATURES.numbers, Vector("v", column="price", size=1)], [label], "time")
    tables = {"user": {"dim": 2, "padding_idx": 7}, "pair": {"hashing": "qr", "buckets": 50}}
    new_trainer(tmp_path, new_model(features, per_feature=tables)).fit(clicks(0, features=features))
    requests = [{"inputs": each["inputs"] | {"price": str(n)}} for n, each in enumerate(GOOD[::2])]
    assert check_as_alone(tmp_path, requests) == ([False] * 3, [105])


def test_a_bad_request_fails_alone(run_dir):
    requests = [BAD[0], *(each for pair in zip(GOOD, BAD[1:], strict=True) for each in pair)]
    assert check_as_alone(run_dir, requests) == ([True, False] * 6 + [True], [111])


def test_a_value_is_not_read_differently_for_its_company(tmp_path):
    features = mt.Features(["user", "item", Bag("tags", delimiter="-")], ["price"], ["click"])
    new_trainer(tmp_path, new_model(features)).fit(clicks(0, features=features))
    for odd, other in (-5, "1-2"), ({"b64": "/y0x"}, [1, 2]):
        requests = [{"instances": [ROW | {"tags": tags}]} for tags in (other, odd, other)]
        assert check_as_alone(tmp_path, [*requests, {"instances": []}]) == ([False] * 4, [2, 1])


@pytest.mark.parametrize(
    ("kind", "features"),
    [
        (Centered, FEATURES),
        (mt.models.DeepFM, mt.Features(FEATURES.ids, labels=[Label("click", kind="share_of_clicks")])),
        (mt.models.DeepFM, mt.Features(FEATURES.ids, [AboveLeast("price")], ["click"])),
    ],
    ids=["model", "task", "feature"],
)
def test_what_may_look_across_rows_sees_one_request_at_a_time(tmp_path, kind, features):
    new_trainer(tmp_path, kind(features), sync_every=None).fit(clicks(0, features=features))
    assert check_as_alone(tmp_path, GOOD[:3], tolerance=0) == ([False] * 3, [100, 3, 2])


def test_a_group_is_no_larger_than_a_request_may_be(run_dir):
    assert check_as_alone(run_dir, [GOOD[0]] * 7 + [{"instances": [ROW] * 250}])[1] == [300, 300, 100, 250]


@pytest.mark.parametrize(("fault", "failures"), [(MemoryError, 0), (ConnectionError, 3)])
def test_after_a_fault_each_is_tried_alone_unless_a_shard_is_away(run_dir, fault, failures):
    def fail_once(*_):
        hook.remove()
        raise fault

    replica = replica_of(run_dir)
    hook = replica.loaded.predictor.model.register_forward_hook(fail_once)
    outcomes, calls = ask(replica, GOOD[:3])
    assert sum(isinstance(outcome, fault) for outcome in outcomes) == failures == 4 - len(calls)


def test_no_error_of_a_model_holds_up_the_next_request(run_dir):
    replica, values = replica_of(run_dir), iter([None])
    replica.loaded.predictor.model.register_forward_hook(lambda *_: next(values))
    outcomes, _ = ask(replica, [{"instances": [ROW] * 300}] * 3)
    assert list(map(type, outcomes)) == [dict, RuntimeError, RuntimeError]


def test_each_request_of_a_group_is_logged_or_refused_on_its_own(run_dir, tmp_path):
    rows = [ROW | {"request_id": id, "timestamp": 5} for id in ("a", 1.5, "c")]
    with closing(FeatureLog(open_sink(str(tmp_path / "log.jsonl")))) as log:
        outcomes, calls = ask(replica_of(run_dir), [{"instances": [row]} for row in rows], log)
    assert calls == [3] and [isinstance(each, mt.InputError) for each in outcomes] == [False, True, False]
    logged = (tmp_path / "log.jsonl").read_text().splitlines()
    assert list(map(json.loads, logged)) == [row | {"time": 5} for row in rows[::2]]


def test_a_refused_request_is_freed_without_the_cycle_collector(run_dir):
    replica, queries = replica_of(run_dir), weakref.WeakSet()
    parse = Query.parse
    gc.disable()
    try:
        with mock.patch.object(Query, "parse", lambda *given: queries.add(query := parse(*given)) or query):
            outcomes, _ = ask(replica, [*BAD, *GOOD])
        assert queries
        del outcomes
        assert not queries
    finally:
        gc.enable()


def test_only_brief_work_stays_on_the_event_loop(run_dir, tmp_path):
    def stays(replica, *requests):
        threads = set()
        with replica.loaded.predictor.model.register_forward_hook(
            lambda *_: threads.add(threading.current_thread())
        ):
            assert all(type(outcome) is dict for outcome in ask(replica, requests)[0])
        return threads == {threading.current_thread()}

    new_trainer(tmp_path, Centered(FEATURES)).fit(clicks(0))
    replica, spread = replica_of(run_dir), {"inputs": GOOD[0]["inputs"] | {"tags": [[1] * 1000]}}
    assert stays(replica, GOOD[0]) and not stays(replica, spread) and not stays(replica, *GOOD)
    assert not stays(replica_of(tmp_path), GOOD[0])
    with replica.turn():
        assert not replica.can_answer_now


@pytest.mark.parametrize("count", [1, 2])
def test_the_model_runs_with_the_threads_that_torch_was_given(run_dir, count):
    # Asked of OpenMP, since asking torch would itself apply the setting to the thread.
    replica, seen, before = replica_of(run_dir), [], torch.get_num_threads()
    threads = ctypes.CDLL(torch._C.__file__).omp_get_max_threads
    replica.loaded.predictor.model.register_forward_pre_hook(lambda *_: seen.append(threads()))
    torch.set_num_threads(37)
    try:
        with ThreadPoolExecutor(1) as loop:
            loop.submit(ask, replica, [{"instances": [ROW]}] * count).result()
    finally:
        torch.set_num_threads(before)
    assert seen == [37]
