"""The one loop behind batch and online passes, and the scoring of held-out data."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from monolith_torch.data.source import Position, Source
from monolith_torch.features.batch import Batch
from monolith_torch.nn.sampling import sampling_weights
from monolith_torch.training.feed import Delivery, Feed
from monolith_torch.training.keeper import Keeper
from monolith_torch.training.ledger import advance
from monolith_torch.training.metrics import Metrics, Scores
from monolith_torch.training.monitor import Monitor
from monolith_torch.training.run_state import RunState

_SCORING_BATCH = 8192
# How long a worker waits for its stream before the team goes on without it.
_PATIENCE_WHEN_BUSY, _PATIENCE_WHEN_IDLE = 0.002, 0.05


class Stopped(Exception):
    """The team has agreed to stop, at a step boundary."""


class Round(NamedTuple):
    """What the workers tell each other before a step. The first two are summed; of the rest, the most."""

    examples: float
    lag: float
    clock: float
    has_more: float
    stop: float
    is_over: float
    wants_snapshot: float
    wants_sync: float


@dataclass(kw_only=True)
class Loop:
    state: RunState
    keeper: Keeper | None
    batch_size: int
    overlap: bool
    stop: threading.Event
    lag: int = 0

    def train(
        self,
        source: Source,
        monitor: Monitor,
        *,
        scores: Scores | None = None,
        drain: bool = False,
        deadline: float = math.inf,
        snapshot: Callable[[], None] | None = None,
    ) -> None:
        """Train on what the ledger has yet to see of `source`. Each batch is scored before its step."""
        state, ledger, is_stream = self.state, self.state.ledger, source.rows is None
        position, patience, own_lag = ledger.position_in(source), _PATIENCE_WHEN_IDLE, 0
        feed = self._feed(source, self.batch_size, position, drain)
        with closing(feed), ThreadPoolExecutor(1, "prefetch") as prefetcher:
            while True:
                started = time.perf_counter()
                delivery = feed.take(patience if is_stream else None)
                if is_stream and delivery.batch is not None:
                    state.clock.check(state.features, [delivery.batch])
                own_lag = own_lag if delivery.lag is None else delivery.lag
                agreed = self._agree(delivery, own_lag, time.monotonic() > deadline)
                if self.overlap and (upcoming := feed.peek().batch) is not None:
                    state.learner.prefetch(upcoming, prefetcher.submit)
                if agreed.examples:
                    state.classes.witness(delivery.batch, state.features.labels, state.team)
                    self._step(delivery.batch, agreed, monitor, scores)
                    ledger.count_step(int(agreed.examples), time.perf_counter() - started)
                advance(position, delivery.position)
                self.lag = int(agreed.lag)
                monitor.advance(int(agreed.examples), ledger.step, self.lag if is_stream else None)
                if not agreed.has_more or agreed.is_over:
                    return
                if agreed.stop:
                    ledger.share()
                    raise Stopped
                if self.keeper and agreed.wants_sync and state.classes.are_complete:
                    self.keeper.sync()
                if snapshot and agreed.wants_snapshot and state.classes.are_complete:
                    snapshot()
                patience = _PATIENCE_WHEN_BUSY if agreed.examples else _PATIENCE_WHEN_IDLE

    @torch.no_grad()
    def score(self, source: Source) -> Metrics:
        """Metrics of the model as it stands. Nothing changes."""
        state, scores = self.state, Scores(self.state.features.labels)
        was_training = state.model.training
        state.learner.align()
        state.model.eval()
        try:
            with closing(self._feed(source, _SCORING_BATCH, {}, drain=False)) as feed:
                while (batch := (delivery := feed.take()).batch) is not None and not self.stop.is_set():
                    scores.add(*_scored(state.learner.logits(batch), batch))
        finally:
            state.model.train(was_training)
        parts, were_cut_short = zip(*state.team.gather((scores, not delivery.is_end)), strict=True)
        if any(were_cut_short):
            raise Stopped
        return Scores.merged(parts).metrics()

    def _step(self, batch: Batch | None, agreed: Round, monitor: Monitor, scores: Scores | None) -> None:
        state = self.state
        stale_tables = state.clock.set(agreed.clock, int(agreed.examples))
        logits = state.learner.step(batch)
        if stale_tables:
            state.sweep(stale_tables)
        if batch is not None and logits is not None:
            scored = _scored(logits, batch)
            monitor.add(*scored)
            if scores is not None:
                scores.add(*scored)

    def _feed(self, source: Source, batch_size: int, position: Position, drain: bool) -> Feed:
        chunks = source.read(batch_size, dict(position), self.state.team.share)
        return Feed(chunks, self.state.features, self.stop, drain=drain)

    def _agree(self, delivery: Delivery, lag: int, is_over: bool) -> Round:
        batch = delivery.batch
        step = self.state.ledger.step + (batch is not None)
        own = Round(
            0 if batch is None else len(batch),
            lag,
            self.state.clock.witness(None if batch is None else batch.timestamps),
            not delivery.is_end,
            self.stop.is_set(),
            is_over,
            *(self.keeper.due(step) if self.keeper else (False, False)),
        )
        examples, lags, *others = zip(*self.state.team.gather_numbers(own), strict=True)
        return Round(sum(examples), sum(lags), *map(max, others))


def _scored(logits: torch.Tensor, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    assert batch.labels is not None
    return logits.numpy(force=True), batch.labels.numpy(), sampling_weights(batch).numpy()
