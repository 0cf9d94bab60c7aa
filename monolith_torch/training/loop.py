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
from monolith_torch.training.callbacks.checkpoint_manager import CheckpointManager
from monolith_torch.training.callbacks.progress_logger import ProgressLogger
from monolith_torch.training.metrics import Metrics, Scores
from monolith_torch.training.prefetcher import PrefetchedBatch, Prefetcher
from monolith_torch.training.progress.train_progress import advance
from monolith_torch.training.run_state import RunState

_SCORING_BATCH = 8192
# How long a worker waits for its stream before the team goes on without it.
_PATIENCE_WHEN_BUSY, _PATIENCE_WHEN_IDLE = 0.002, 0.05


class Stopped(Exception):
    """The team has agreed to stop, at a step boundary."""


class StepVote(NamedTuple):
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
    checkpoints: CheckpointManager | None
    batch_size: int
    overlap: bool
    stop: threading.Event
    lag: int = 0

    def train(
        self,
        source: Source,
        monitor: ProgressLogger,
        *,
        scores: Scores | None = None,
        drain: bool = False,
        deadline: float = math.inf,
        snapshot: Callable[[], None] | None = None,
    ) -> None:
        """Train on what the ledger has yet to see of `source`. Each batch is scored before its step."""
        state, progress, is_stream = self.state, self.state.progress, source.rows is None
        position, patience, own_lag = progress.position_in(source), _PATIENCE_WHEN_IDLE, 0
        prefetcher = self._prefetcher(source, self.batch_size, position, drain)
        with closing(prefetcher), ThreadPoolExecutor(1, "prefetch") as puller:
            while True:
                started = time.perf_counter()
                taken = prefetcher.take(patience if is_stream else None)
                if is_stream and taken.batch is not None:
                    state.clock.check(state.features, [taken.batch])
                own_lag = own_lag if taken.lag is None else taken.lag
                agreed = self._agree(taken, own_lag, time.monotonic() > deadline)
                if self.overlap and (upcoming := prefetcher.peek().batch) is not None:
                    state.train_step.prefetch(upcoming, puller.submit)
                if agreed.examples:
                    state.classes.witness(taken.batch, state.features.labels, state.workers)
                    self._step(taken.batch, agreed, monitor, scores)
                    progress.count_step(int(agreed.examples), time.perf_counter() - started)
                advance(position, taken.position)
                self.lag = int(agreed.lag)
                monitor.advance(int(agreed.examples), progress.step, self.lag if is_stream else None)
                if not agreed.has_more or agreed.is_over:
                    return
                if agreed.stop:
                    progress.share()
                    raise Stopped
                if self.checkpoints and agreed.wants_sync and state.classes.are_complete:
                    self.checkpoints.sync()
                if snapshot and agreed.wants_snapshot and state.classes.are_complete:
                    snapshot()
                patience = _PATIENCE_WHEN_BUSY if agreed.examples else _PATIENCE_WHEN_IDLE

    @torch.no_grad()
    def score(self, source: Source) -> Metrics:
        """Metrics of the model as it stands. Nothing changes."""
        state, scores = self.state, Scores(self.state.features.labels)
        was_training = state.model.training
        state.train_step.align()
        state.model.eval()
        try:
            with closing(self._prefetcher(source, _SCORING_BATCH, {}, drain=False)) as prefetcher:
                while (batch := (taken := prefetcher.take()).batch) is not None and not self.stop.is_set():
                    scores.add(*_scored(state.train_step.logits(batch), batch))
        finally:
            state.model.train(was_training)
        parts, were_cut_short = zip(*state.workers.gather((scores, not taken.is_end)), strict=True)
        if any(were_cut_short):
            raise Stopped
        return Scores.merged(parts).metrics()

    def _step(
        self, batch: Batch | None, agreed: StepVote, monitor: ProgressLogger, scores: Scores | None
    ) -> None:
        state = self.state
        stale_tables = state.clock.set(agreed.clock, int(agreed.examples))
        logits = state.train_step.step(batch)
        if stale_tables:
            state.sweep(stale_tables)
        if batch is not None and logits is not None:
            scored = _scored(logits, batch)
            monitor.add(*scored)
            if scores is not None:
                scores.add(*scored)

    def _prefetcher(self, source: Source, batch_size: int, position: Position, drain: bool) -> Prefetcher:
        chunks = source.read(batch_size, dict(position), self.state.workers.share)
        return Prefetcher(chunks, self.state.features, self.stop, drain=drain)

    def _agree(self, taken: PrefetchedBatch, lag: int, is_over: bool) -> StepVote:
        batch = taken.batch
        step = self.state.progress.step + (batch is not None)
        own = StepVote(
            0 if batch is None else len(batch),
            lag,
            self.state.clock.witness(None if batch is None else batch.timestamps),
            not taken.is_end,
            self.stop.is_set(),
            is_over,
            *(self.checkpoints.due(step) if self.checkpoints else (False, False)),
        )
        examples, lags, *others = zip(*self.state.workers.gather_numbers(own), strict=True)
        return StepVote(sum(examples), sum(lags), *map(max, others))


def _scored(logits: torch.Tensor, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    assert batch.labels is not None
    return logits.numpy(force=True), batch.labels.numpy(), sampling_weights(batch).numpy()
