"""The one loop behind batch and online passes, and the scoring of held-out data."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from monolith_torch.data.dataset import Dataset
from monolith_torch.data.source import BatchSize, Position, Share, Source
from monolith_torch.features.batch import Batch
from monolith_torch.metrics.figures import Figures
from monolith_torch.tasks.evaluation import Evaluation, scoring_batch_size
from monolith_torch.tasks.importance import FeatureImportance, permutation_importance
from monolith_torch.training.callbacks.callback import Step
from monolith_torch.training.pace.prefetcher import PrefetchedBatch, Prefetcher
from monolith_torch.training.pace.threads import Threads
from monolith_torch.training.progress.train_progress import advance
from monolith_torch.training.run_state import RunState
from monolith_torch.training.step import evaluating

# How long a worker waits for its stream before the others go on without it.
_PATIENCE_WHEN_BUSY, _PATIENCE_WHEN_IDLE = 0.002, 0.05


class Stopped(Exception):
    """The workers have agreed to stop, at a step boundary."""


class Rewound(Exception):
    """A rollback has moved the run back in its stream, so the prefetched batches must be dropped."""


class StepVote(NamedTuple):
    """What the workers exchange before a step. The first two are summed, and the rest take the maximum."""

    examples: float
    lag: float
    clock: float
    has_more: float
    stop: float
    is_over: float


@dataclass(kw_only=True)
class Loop:
    state: RunState
    threads: Threads
    overlap: bool
    stop: threading.Event

    def train(
        self, source: Source, rows: int | None = None, *, drain: bool = False, deadline: float = math.inf
    ) -> None:
        """Train on `source` from the run's position in it. `rows` is the size of the whole pass."""
        state, progress, is_stream = self.state, self.state.progress, source.rows is None
        position, patience, own_lag = progress.position_in(source), _PATIENCE_WHEN_IDLE, 0
        sizes, before = state.train_step.batch_sizes, progress.examples
        # The reader is ahead of the steps, so it assumes that the other workers read as much.
        prefetcher = self._prefetcher(
            source, lambda own: sizes.after(before + own * sizes.workers, rows), position, self.stop, drain
        )
        with (
            closing(prefetcher),
            ThreadPoolExecutor(1, "prefetch") as puller,
            self.threads.fitted(state.features) as fit_threads,
        ):
            while True:
                started = time.perf_counter()
                fit_threads(sizes.after(progress.examples, rows))
                taken = prefetcher.take(patience if is_stream else None)
                if is_stream and taken.batch is not None:
                    state.clock.check(state.features, [taken.batch])
                own_lag = own_lag if taken.lag is None else taken.lag
                agreed, due = self._agree(taken, own_lag, time.monotonic() > deadline)
                if self.overlap and (upcoming := prefetcher.peek().batch) is not None:
                    state.train_step.prefetch(upcoming, puller.submit)
                step = self._step(taken.batch, agreed, is_stream) if agreed.examples else None
                advance(position, taken.position)
                state.lag = int(agreed.lag)
                if step:
                    state.callbacks.call("on_step", step)
                    progress.seconds += time.perf_counter() - started
                if not agreed.has_more or agreed.is_over:
                    return
                if agreed.stop:
                    progress.share()
                    raise Stopped
                state.callbacks.call_due(due)
                patience = _PATIENCE_WHEN_BUSY if agreed.examples else _PATIENCE_WHEN_IDLE

    def score(self, source: Source, seen: Sequence[Dataset] | None = None) -> Figures:
        """The run's metrics for the current model."""
        return self.measure(source, self.state.evaluation(), seen=seen).compute()

    @torch.no_grad()
    def measure(
        self,
        source: Source,
        evaluation: Evaluation,
        *,
        may_stop: bool = True,
        seen: Sequence[Dataset] | None = None,
        model: torch.nn.Module | None = None,
    ) -> Evaluation:
        """Score each worker's part of `source`, and return the merged `evaluation`. Nothing is trained.

        `seen` and `model` replace the run's own.
        """
        state = self.state
        was_training, stop = state.model.training, self.stop if may_stop else threading.Event()
        size = scoring_batch_size(state.train_step.tasks)
        state.train_step.align()
        state.model.eval()
        try:
            with (
                closing(self._prefetcher(source, size, {}, stop, drain=False)) as prefetcher,
                self.threads.fitted(state.features) as fit_threads,
            ):
                fit_threads(min(size, source.rows or size))
                outputs_of = state.train_step.scorer(
                    state.model if model is None else model, evaluation, state.seen if seen is None else seen
                )
                while (batch := (taken := prefetcher.take()).batch) is not None and not stop.is_set():
                    evaluation.add(outputs_of(batch), batch)
        finally:
            state.model.train(was_training)
        parts, were_cut_short = zip(*state.workers.gather((evaluation, not taken.is_end)), strict=True)
        if any(were_cut_short):
            raise Stopped
        return Evaluation.merged(parts)

    def importance(self, data: Dataset, rows: int, overall: dict[str, Any]) -> FeatureImportance:
        """Every worker scores the same sample, and so gets the same result."""
        state = self.state

        def batches_of(part: Dataset, size: int) -> Iterator[Batch]:
            source, to_batch = state.past.reading(part, state.features, state.progress)
            return (to_batch(chunk.examples) for chunk in source.read(size, {}, Share()))

        with evaluating([state.model]), self.threads.fitted(state.features) as fit_threads:
            fit_threads(scoring_batch_size(state.train_step.tasks))
            outputs_of = partial(state.train_step.outputs_of, state.model)
            return permutation_importance(data, rows, state.metrics, batches_of, outputs_of, overall)

    def _step(self, batch: Batch | None, agreed: StepVote, is_stream: bool) -> Step:
        state, examples = self.state, int(agreed.examples)
        state.label_check.observe(batch, state.features, state.workers)
        state.clock.set(agreed.clock, examples)
        if is_stream:
            batch = state.past.step(batch, state.features, state.progress)
        outputs = state.train_step.step(batch)
        state.progress.count_step(examples)
        return Step(state.progress.step, examples, batch, outputs)

    def _prefetcher(
        self, source: Source, batch_size: BatchSize, position: Position, stop: threading.Event, drain: bool
    ) -> Prefetcher:
        state = self.state
        source, to_batch = state.past.reading(source, state.features, state.progress)
        chunks = source.read(batch_size, dict(position), state.workers.share)
        return Prefetcher(chunks, to_batch, stop, state.train_step.prepare, drain=drain)

    def _agree(self, taken: PrefetchedBatch, lag: int, is_over: bool) -> tuple[StepVote, Sequence[float]]:
        """Combine the workers' votes on the step and on the callbacks that are due, in one exchange."""
        state, batch = self.state, taken.batch
        own = StepVote(
            0 if batch is None else len(batch),
            lag,
            state.clock.local_time(None if batch is None else batch.timestamps),
            not taken.is_end,
            self.stop.is_set(),
            is_over,
        )
        votes = state.callbacks.votes(state.progress.step + (batch is not None))
        examples, lags, *others = zip(*state.workers.gather_numbers([*own, *votes]), strict=True)
        agreed = [sum(examples), sum(lags), *map(max, others)]
        return StepVote(*agreed[: len(own)]), agreed[len(own) :]
