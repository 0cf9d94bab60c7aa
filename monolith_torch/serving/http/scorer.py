"""Scoring requests in order of arrival, batching those that are already waiting."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import cast

import torch
from starlette.exceptions import HTTPException

from monolith_torch.data.kafka.records import Record
from monolith_torch.serving.http.connections import MOST_CONNECTIONS
from monolith_torch.serving.http.feature_log import FeatureLog
from monolith_torch.serving.http.limits import RequestLimits
from monolith_torch.serving.http.query import Query
from monolith_torch.serving.http.query_group import QueryGroup, is_all_built_in
from monolith_torch.serving.http.recommending import recommendations
from monolith_torch.serving.replica.served_replica import ServedReplica
from monolith_torch.serving.replica.version import Version

_MOST_WAITING = MOST_CONNECTIONS * 3 // 4  # the rest are left for health checks
_MOST_AT_ONCE = 64
_BRIEF_BYTES = 64 << 10  # of a request written out in full: a few milliseconds of work
# Iterations of the event loop between groups, to send the answers and queue new requests. The next group
# is then larger, and the two threads do not contend for the GIL at each call of the model.
_PASSES = 4


@dataclass(eq=False)
class _WaitingRequest:
    body: bytes
    check: Callable[[Version], None]
    recommends: bool
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    outcome: Record | Exception | None = None

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.outcome = error


class Scorer:
    """Runs predictions that may be slow on a thread, so that the other routes stay responsive."""

    def __init__(self, replica: ServedReplica, log: FeatureLog | None, limits: RequestLimits) -> None:
        self._replica, self._log, self._limits = replica, log, limits
        # A new thread's matrix products would take every core, whatever `torch.set_num_threads` was told.
        self._thread = ThreadPoolExecutor(1, "predict", initializer=torch.init_num_threads)
        self._waiting: deque[_WaitingRequest] = deque()
        self._room = limits.buffered_bytes
        self._work: asyncio.Task[None] | None = None

    async def score(self, body: bytes, check: Callable[[Version], None], recommends: bool = False) -> Record:
        """Queue a request and return its answer. `check` may reject the version that is about to answer."""
        if len(self._waiting) >= _MOST_WAITING or len(body) > self._room:
            raise HTTPException(503, "too many requests are waiting to be scored: try again")
        if not self._waiting:
            self._work = asyncio.create_task(self._answer_all())
        self._waiting.append(request := _WaitingRequest(body, check, recommends))
        self._room -= len(body)
        await request.answered.wait()
        try:
            if isinstance(request.outcome, Exception):
                raise request.outcome
            return cast(Record, request.outcome)
        finally:
            request.outcome = None  # an error's traceback leads back here, and would keep the bodies alive

    async def _answer_all(self) -> None:
        while self._waiting:
            head, loop = self._waiting[0], asyncio.get_running_loop()
            first = list(takewhile(lambda each: not each.recommends, islice(self._waiting, _MOST_AT_ONCE)))
            with head.failing_alone():
                if head.recommends:
                    head.outcome = await loop.run_in_executor(self._thread, self._recommend, head)
                elif len(first) == 1:
                    self._answer_if_brief(head)
                if head.outcome is None:
                    await loop.run_in_executor(self._thread, self._answer_some, first)
            while self._waiting and self._waiting[0].outcome is not None:
                self._room += len(self._waiting[0].body)
                self._waiting.popleft().answered.set()
            for _ in range(_PASSES if self._waiting else 0):
                await asyncio.sleep(0)

    def _recommend(self, request: _WaitingRequest) -> Record:
        with self._replica.turn():
            version, predictor, _ = self._replica.loaded
            request.check(version)
            answer = recommendations(request.body, predictor.recommender, self._limits)
        return answer | {"version": version.number}

    def _answer_if_brief(self, request: _WaitingRequest) -> None:
        """Answer a small request on the event loop, since a switch of threads would add a quarter."""
        replica = self._replica
        if (
            len(request.body) <= _BRIEF_BYTES
            and replica.can_answer_now
            and is_all_built_in(replica.loaded.predictor)
        ):
            torch.init_num_threads()
            self._answer_some([request], _BRIEF_BYTES)

    def _answer_some(self, requests: Sequence[_WaitingRequest], most_bytes: float = math.inf) -> None:
        """Answer the first request and all that fit in its group, or none if one exceeds `most_bytes`."""
        with self._replica.turn():
            version, predictor, _ = self._replica.loaded
            features, group = predictor.features, QueryGroup(self._replica, self._limits)
            queries: dict[_WaitingRequest, Query] = {}
            for request in requests:
                if queries and not group.has_room(len(request.body)):
                    break
                with request.failing_alone():
                    query = Query.parse(request.body, self._limits, features.columns)
                    if query.size > most_bytes:
                        return
                    request.check(version)
                    query.read(features)
                    group.add(query)
                    queries[request] = query
            try:
                scores = group.score()
            except ConnectionError as error:  # alone, each would wait for the same shard in turn
                for request in queries:
                    request.outcome = error
                return
            for request, query in queries.items():
                with request.failing_alone():
                    answer = query.answer(predictor, scores.get(query))
                    if self._log:
                        query.prepare_for_log(features)
                        self._log.add(query, features.timestamp, features.time_format)
                    request.outcome = answer | {"version": version.number}
