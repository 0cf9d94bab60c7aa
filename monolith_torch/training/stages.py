"""How `fit`, `fit_online` and `replay` drive the training loop through their data."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from monolith_torch.data.dataset import Dataset
from monolith_torch.data.late_labels import GeneratedSource, JoinTiming, LateLabels
from monolith_torch.data.source import Position, Share, Source
from monolith_torch.durations import Duration, to_seconds
from monolith_torch.errors import InputError, check_count
from monolith_torch.metrics.figures import flattened
from monolith_torch.signals import interrupts_deferred
from monolith_torch.training.callbacks.callback import Epoch, Stage
from monolith_torch.training.callbacks.checkpoint_manager import CheckpointManager
from monolith_torch.training.callbacks.progress_logger import ProgressLogger
from monolith_torch.training.callbacks.validation import Validation
from monolith_torch.training.loop import Loop, Rewound, Stopped
from monolith_torch.training.progress.train_progress import SKIPPED, advance
from monolith_torch.training.replay import Replay, with_baseline

logger = logging.getLogger(__name__)


class Stages:
    """Runs the trainer's three training calls. `stopped` is whether the last one was interrupted."""

    def __init__(
        self,
        loop: Loop,
        checkpoints: CheckpointManager | None,
        validation: Validation,
        progress_logger: ProgressLogger,
        seed: int,
    ) -> None:
        self._loop, self._state, self._checkpoints = loop, loop.state, checkpoints
        self._validation, self._progress_logger, self._seed = validation, progress_logger, seed
        self.stopped = self.is_training = False

    def batch(
        self,
        data: Dataset,
        epochs: int,
        shuffle: bool | None,
        validation: Dataset | None,
        patience: int | None,
        monitor: str | None,
    ) -> None:
        state = self._state
        check_count("epochs", epochs)
        data = state.adopt(data)
        state.check_trainable(is_shuffled=data.is_shuffled or bool(shuffle))
        state.progress.meet(data, self._seed)
        state.label_check.require_in(data)
        with (
            self._validation.planned(data, validation, patience, monitor),
            self._stage(Stage("batch", epochs * len(data))),
        ):
            step = state.progress.step
            for number in range(1, epochs + 1):
                self._epoch(data, epoch := Epoch(number, is_last=number == epochs), shuffle)
                if epoch.is_last and number < epochs:
                    state.progress.waive(data, epochs - number)
                    break
            if state.progress.step == step:
                logger.warning("The run has already finished its passes over %s.", data.name)

    def online(self, source: Source, start: Position | None, drain: bool, duration: Duration | None) -> None:
        state = self._state
        if source.rows is not None:
            raise InputError("fit_online takes a stream; a data set goes to fit or replay")
        if not (state.features.labels or state.features.sides):
            raise InputError("training on a stream needs a label, unless the model is a TwoTower")
        if not source.features.agrees_with(state.features):
            raise InputError("the stream must be read with the trainer's own features: trainer.features")
        if source.features.to_json() != state.features.to_json():
            source.features = state.features  # type: ignore[misc]
        state.check_trainable(is_shuffled=False)
        deadline = math.inf if duration is None else time.monotonic() + to_seconds(duration, "duration")
        self._place_in(source, start)
        with self._stage(Stage("online", stream=source)):
            try:
                while True:
                    self._place_in(source, start)  # a rollback may have gone to before this pass
                    with suppress(Rewound):
                        self._loop.train(source, drain=drain, deadline=deadline)
                        break
            except Stopped:
                if state.lag <= state.progress.examples:  # unless most of the stream is unread
                    state.settle()
                raise
            state.settle()

    def replay(self, stream: Dataset, slices: int, timing: JoinTiming | None) -> Replay:
        state = self._state
        check_count("slices", slices)
        stream = state.viewed(stream).in_time_order()
        # Quantiles are fitted on the first slice only, so that later slices do not leak into them.
        state.adopt(stream.slices(slices)[0])
        stream = state.adopt(stream)
        state.check_trainable(is_shuffled=stream.is_shuffled)
        state.progress.meet(stream, self._seed)
        state.label_check.require_in(stream)
        progress, parts, name = state.progress, stream.slices(slices), f"replay {stream.fingerprint} {slices}"
        late = timing and LateLabels(stream.features, timing, self._seed)
        name += f" {timing}" if timing else ""
        notes = progress.notes.setdefault(f"{name} {progress.visits[name]}", {"frozen": [], "scores": []})
        replay = Replay(stream.title, state.train_step.tasks.names, notes["scores"])

        def unseen(part: Dataset) -> Source:
            """The slice's untrained rows. With late labels, scoring them must not advance histories."""
            rows = progress.coverage.unseen(part)
            return GeneratedSource(rows.features, rows.rows, rows.fingerprint, rows.read) if late else rows

        with self._stage(Stage("replay", len(stream))):
            # Both models leave out the same items: those of all rows before the slice.
            seen = [state.seen + (parts[:n] if state.excludes_seen else []) for n in range(slices)]
            notes["frozen"] = notes["frozen"] or list(map(self._loop.score, map(unseen, parts), seen))
            for number, part in enumerate(parts):
                if number == len(notes["scores"]):
                    notes["scores"].append(
                        with_baseline(self._loop.score(unseen(part)), notes["frozen"][number])
                    )
                    state.callbacks.log(flattened(notes["scores"][-1], "online/"))
                if late:
                    self._late_pass(
                        part, late.during(part, next(iter(parts[number + 1 :]), None)), notes, number
                    )
                else:
                    self._pass(part, shuffle=False)
            if late:
                progress.coverage.take_in(stream)
                progress.waive(stream, 1)
            progress.end_pass(name)
            state.settle()
            state.results["online"] = replay.metrics
            if self._checkpoints and state.workers.is_leader:
                replay.save(self._checkpoints.folder)
        return replay

    def _place_in(self, source: Source, start: Position | None) -> None:
        """Set the stream's starting position, and pass it the ranges that a rollback skipped."""
        progress = self._state.progress
        position = progress.position_in(source)
        advance(
            position, progress.earlier.start_in(source) if start is None and not position else start or {}
        )
        skipped = [each for each in progress.notes.get(SKIPPED, ()) if each[2] > position.get(each[0], 0)]
        if hasattr(source, "skip"):
            source.skip(skipped)
        elif skipped:
            raise InputError(f"a rollback has left out part of the stream, which {source!r} cannot skip")

    def _late_pass(self, part: Dataset, leaving: GeneratedSource, notes: dict[str, Any], number: int) -> None:
        """Train on the delayed examples of one slice.

        A resumed run rereads the slices that it has trained on, to rebuild the examples that are still
        pending.
        """
        state = self._state
        state.note_pass(part)
        if number < notes.get("trained", 0):
            deque(leaving.read(len(part), {}, Share()), maxlen=0)
            self._progress_logger.skip(len(part))
        else:
            self._loop.train(leaving, len(part))
            notes["trained"] = number + 1
            del state.progress.offsets[leaving.fingerprint]

    def _epoch(self, data: Dataset, epoch: Epoch, shuffle: bool | None) -> None:
        """Run one epoch. The progress records the open epoch, so a resumed run calls each hook once."""
        state, notes = self._state, self._state.progress.notes
        mark = [epoch.number, len(data), state.progress.visits[data.fingerprint]]

        def begin() -> None:
            if notes.get("epoch") != mark:
                notes["epoch"] = mark
                state.callbacks.call("on_epoch_start", epoch)

        self._pass(data, shuffle, begin)
        state.settle()
        if notes.get("epoch") == mark:
            state.callbacks.call("on_epoch_end", epoch)
            if epoch.is_last:
                self._validation.conclude()
            del notes["epoch"]

    def _pass(self, data: Dataset, shuffle: bool | None, begin: Callable[[], None] = lambda: None) -> None:
        """Make one pass over the data, skipping the rows that were trained on before a resume."""
        state = self._state
        visit = state.progress.visits[data.fingerprint]
        state.note_pass(data)
        reorders = (visit and data.is_shuffled and shuffle is not False) or (shuffle and not data.is_shuffled)

        mixes = state.wants_mixing(shuffle, data.is_shuffled)

        def order() -> Dataset:
            if mixes:
                return state.train_step.mixed(data, self._seed + 1 + visit)
            return data.shuffled(self._seed + 1 + visit) if reorders else data

        with state.progress.passing(data, order, state.clock.now) as rest:
            self._progress_logger.skip(len(data) - len(rest or ()))
            if rest:
                state.past.take_in(data, state.progress)
                begin()
                self._loop.train(rest, len(data))
                if (mixes or reorders) and not data.is_shuffled:
                    state.train_step.after_reordering(data)

    @contextmanager
    def _stage(self, stage: Stage) -> Iterator[None]:
        """Wrap a training call: call the start and end hooks, which save the run even if it is stopped."""
        state, checkpoints = self._state, self._checkpoints
        if self.is_training:
            raise InputError("the trainer is training already: a callback cannot make it begin again")
        state.results.pop("test", None)
        with ExitStack() as stack:
            stack.enter_context(self.interrupts_deferred())
            stack.enter_context(checkpoints.writing() if checkpoints else nullcontext())
            stack.callback(state.model.train, state.model.training)
            stack.callback(setattr, self, "is_training", False)
            stack.callback(state.callbacks.call, "teardown")
            state.model.train()
            self.is_training = True
            state.callbacks.call("on_start", stage)
            with suppress(Stopped):
                self.stopped = True
                yield
                self.stopped = False
            state.label_check.check()
            state.prepare_to_store()
            state.callbacks.call("on_end")

    def interrupts_deferred(self) -> AbstractContextManager[None]:
        return interrupts_deferred(self._loop.stop, lambda: self.stopped)
