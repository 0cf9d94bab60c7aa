"""The guard, which holds the servers at the last good version while the training data is broken."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import nn

from monolith_torch.checkpoint import tensor_file
from monolith_torch.checkpoint.versions.holds import HELD, PROMOTE, ROLLBACK
from monolith_torch.data.source import Skipped, Source
from monolith_torch.metrics.figures import Figures
from monolith_torch.training.callbacks.callback import Callback, Stage, Step
from monolith_torch.training.callbacks.checkpoint_manager import CheckpointManager
from monolith_torch.training.callbacks.interval import Interval
from monolith_torch.training.guard.held_model import ENOUGH_RECORDS, HeldModelComparison, copy_at
from monolith_torch.training.guard.keeper import HoldKeeper
from monolith_torch.training.guard.monitor import Monitor, StepSums, WorkerStep
from monolith_torch.training.guard.verdict import far_worse
from monolith_torch.training.guard.watch import Mark
from monolith_torch.training.loop import Rewound
from monolith_torch.training.run_state import RunState

if TYPE_CHECKING:
    from monolith_torch.training.trainer import Trainer

logger = logging.getLogger(__name__)

# Steps are reviewed in groups, after this many examples or steps or this long, to keep the cost low.
_REVIEW_EXAMPLES, _REVIEW_STEPS, _REVIEW_EVERY = 32_768, 256, "0.25s"
# Allowed after a skip, whose bad edges are still trained on, and for the last comparison of a pass.
_AUC_TOLERANCE = 0.003
_LAST_RECORDS = 1024  # enough for a comparison when no more are coming


class Guard(Callback):
    """Raises and lifts holds, and carries out `rollback` and `promote`.

    Training continues during a hold. The held model then judges the data, since the one in training adapts to
    it. If `watches` is false, the guard only carries out the commands.
    """

    def __init__(self, state: RunState, checkpoints: CheckpointManager, watches: bool) -> None:
        self._state, self._checkpoints, self._watches = state, checkpoints, watches
        self.keeper, self.alarms = HoldKeeper(state, checkpoints), 0
        self.monitor: Monitor | None = None
        self._steps: list[WorkerStep] = []
        self._examples = self._heard = self._first_step = 0
        self._reviews, self._stack = Interval(_REVIEW_EVERY, "reviews"), ExitStack()
        self._stream: Source | None = None
        self._held: tuple[int | None, nn.Module | None] = None, None
        self._comparison: HeldModelComparison | None = None
        self._stretches: list[Skipped] = []
        self._last_test: Figures = {}
        self._is_new, self._is_repeating, self._has_seen = True, False, False
        checkpoints.before_storing = self.review
        checkpoints.is_data_broken = lambda: self.monitor is not None and self.monitor.is_broken

    def on_resume(self) -> None:
        """Called once the trainer has loaded the run."""
        state = self._state
        if self.keeper.refresh(from_files=True).state == ROLLBACK:
            with self._checkpoints.writing():
                self._obey()
        elif test := state.workers.on_leader(lambda: self._checkpoints.folder.read_metrics().get("test")):
            names = state.train_step.tasks.names
            self._last_test = test if len(names) > 1 else {names[0]: test}

    def on_start(self, trainer: "Trainer", stage: Stage) -> None:
        state, self._stream, self._is_new = self._state, stage.stream, False
        self._first_step = trainer.step
        self._make_monitor()
        if stage.stream is not None:
            state.resumed_from = None
        self._begin()
        self.keeper.refresh(from_files=True)
        self._obey()
        if self.monitor and self.monitor.is_broken and not (self.keeper.hold.is_on or self._is_replacing()):
            self._begin(afresh=True)  # or it could raise no alarm
        self._stack.enter_context(self.keeper.listening())
        if self.keeper.hold.is_on:
            logger.warning(
                "The run is held at version %s: %s.", self.keeper.hold.version, self.keeper.hold.reason
            )

    def on_step(self, trainer: "Trainer", step: Step) -> None:
        if self.monitor is None:
            return
        was_repeating = self._is_repeating
        self._is_repeating = self._state.progress.is_repeating(step.examples)
        if self._is_repeating:  # scores of rows that were trained on before are no evidence
            if not was_repeating:
                self.review()
                for watch, instrument in zip(self.monitor.watches, self.monitor.labels, strict=False):
                    watch.forget(instrument.of_the_fit)
            return
        if was_repeating:
            self._begin()
        self._steps.append(WorkerStep(step.number, self._position(), step.batch, step.outputs))
        self._examples += step.examples
        most = ENOUGH_RECORDS // 8 if self.keeper.hold.is_on else _REVIEW_EXAMPLES
        if self._examples >= most or len(self._steps) >= _REVIEW_STEPS:
            self.review()

    def is_due(self, step: int) -> bool:
        return self.keeper.has_news or (self._stream is not None and self._reviews.is_due(step))

    def on_due(self, trainer: "Trainer") -> None:
        self._reviews.restart(0)
        self.review()
        if self.keeper.refresh().state == ROLLBACK and self._stream is None:
            raise self.keeper.too_far_back()
        if self._obey():
            raise Rewound
        self._decide()
        if self._stream and self.monitor and self.monitor.watches[-1].is_ready:
            self._checkpoints.snapshot_if_grown()

    def on_end(self, trainer: "Trainer") -> None:
        self.review()
        if self.keeper.refresh(from_files=True).state == PROMOTE:
            self._obey()
        # A resumed program repeats its finished calls without training, and those must not decide.
        elif not trainer.stopped and (self._stream is not None or trainer.step != self._first_step):
            self._decide(is_last=True)
        if self.keeper.hold.is_on:
            logger.warning(
                "The run is held at version %s, so this model is not served. `promote` serves it, and "
                "`rollback` goes back.",
                self.keeper.hold.version,
            )

    def teardown(self, trainer: "Trainer") -> None:
        self._stack.close()
        self._steps, self._examples, self._held = [], 0, (None, None)

    def review(self) -> None:
        """Judge the steps since the last review. It runs before anything is saved or published."""
        steps, self._steps, self._examples = self._steps, [], 0
        if not steps or (monitor := self.monitor) is None:
            return
        self._has_seen = True
        monitor.remember(tally := monitor.tally(steps))
        if self.keeper.hold.is_on:
            self._compare(monitor, steps, tally)
        elif alarm := monitor.judge(tally):
            self._hold(alarm.good, alarm.reason)
        if self.keeper.hold.is_on and self._stream is not None:
            self._stretches = monitor.bad_stretches(self._stretches)

    def tested(self, rows: int, figures: Figures, score: Callable[[nn.Module], Figures]) -> None:
        """Hold a resumed run that tests far worse than the model it resumed from, as overfitting can cause.

        The earlier run's test metrics are of other rows, so they only decide whether to `score` its model on
        these.
        """
        state, version = self._state, self._state.resumed_from
        if self.monitor is None or version is None or self.keeper.hold.is_on or rows < _LAST_RECORDS:
            return
        last, self._last_test = self._last_test, {}
        if (
            far_worse(figures, last)
            and (stored := self.keeper.stored(version))
            and stored.last.step < state.progress.step
        ):
            model = copy_at(state, stored)
            if model and (reason := far_worse(figures, score(model))):
                with self._checkpoints.writing():
                    self._hold(stored.last.step, reason)

    def state_dict(self) -> dict[str, Any]:
        own = {"heard": self._heard, "stretches": self._stretches}
        return {"monitor": self.monitor.state_dict(), **own} if self.monitor and self._has_seen else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._heard, self._stretches, self._has_seen = state["heard"], state["stretches"], True
        if monitor := self._make_monitor():
            monitor.load_state_dict(state["monitor"])

    def _make_monitor(self) -> Monitor | None:
        """Create the monitor. The labels must be known by now."""
        if self._watches and self.monitor is None:
            self.monitor = Monitor(self._state.train_step.tasks, self._state.workers)
            self._state.figures = self.monitor.figures
        return self.monitor

    def _hold(self, good_step: int, reason: str) -> None:
        state = self._state
        # A first pass over files has nothing to be compared with, and may be in any order.
        if state.is_settled or self._stream is not None:
            if self._is_replacing():
                logger.error("This run does not replace the old one until its data is normal: %s.", reason)
                return
            self.keeper.place(good_step, reason)
        if not self.keeper.hold.is_on:
            self._accept()
            return
        self.alarms, self._comparison = self.alarms + 1, None
        logger.error(
            "The guard holds the servers at version %s: %s. Training continues, and nothing is published "
            "until the data is normal and the model is as good as that version, or until `promote`.",
            *(self.keeper.hold.version, reason),
        )

    def _compare(self, monitor: Monitor, steps: Sequence[WorkerStep], new: StepSums) -> None:
        state, hold = self._state, self.keeper.hold
        if self._held[0] != hold.version:
            self._held, self._comparison = (None, None), None
            stored = self.keeper.held()
            self._held = hold.version, copy_at(state, stored) if stored else None
            # A snapshot may be of a much younger model, which scored worse.
            if stored and "trainer" in stored.last.parts:
                saved = state.workers.on_leader(lambda: tensor_file.from_bytes(stored.read("trainer")))
                monitor.take_usual_scores(
                    saved.get("callbacks", {}).get(type(self).__name__, {}).get("monitor")
                )
        if (model := self._held[1]) is None:
            return
        scored = [
            each._replace(outputs=state.train_step.outputs_of(model, each.batch)) if each.batch else each
            for each in steps
        ]
        was_broken, held = monitor.is_broken, monitor.tally(scored)
        if monitor.judge(held) or was_broken or monitor.is_broken:
            self._comparison = None
            return
        if self._comparison is None or self._comparison.records >= 2 * ENOUGH_RECORDS:
            self._comparison = HeldModelComparison(monitor.labels)
        self._comparison.add(new, held)
        self._decide()

    def _decide(self, *, is_last: bool = False) -> None:
        hold, comparison = self.keeper.hold, self._comparison
        if hold.state != HELD or not self.keeper.has_caught_up(self._stream):
            return
        least_records = ENOUGH_RECORDS if not is_last else 0 if hold.until else _LAST_RECORDS
        tolerance = _AUC_TOLERANCE if is_last else 0
        if hold.until and (self.monitor is None or (hold.skip and not self.monitor.is_broken)):
            if comparison is None or comparison.is_passed(_AUC_TOLERANCE):
                self._lift("the trainer has caught up")
        elif comparison and comparison.records >= least_records and comparison.is_passed(tolerance):
            self._lift("the data is normal, and the new model is no worse than the held one")

    def _lift(self, reason: str) -> None:
        self._begin(afresh=True)
        self.keeper.lift(reason)
        if not self.keeper.hold.is_on:
            logger.warning("The hold is lifted: %s.", reason)

    def _obey(self) -> bool:
        """Carry out a pending `promote` or `rollback`. True if the trainer has rolled back."""
        hold = self.keeper.hold
        if hold.state == PROMOTE or (hold.is_promoted and hold.number > self._heard):
            self._heard, self._has_seen = hold.number, True
            self._accept()
            if hold.is_on:
                self._lift("it was promoted")
            else:
                self._begin(afresh=True)
        if hold.state == ROLLBACK:
            self._steps, self._examples = [], 0

            def restored() -> None:
                self._heard, self._stretches = hold.number, []
                self._accept()  # the snapshot may be one that was promoted
                self._begin(afresh=True)

            self.keeper.go_back(self._stretches, restored, is_new=self._is_new, is_watched=self._watches)
        return hold.state == ROLLBACK

    def _is_replacing(self) -> bool:
        return self._state.workers.on_leader(lambda: self._checkpoints.folder.is_replacing)

    def _accept(self) -> None:
        if self.monitor is not None:
            self.monitor.accept()

    def _begin(self, *, afresh: bool = False) -> None:
        if afresh:
            self._held, self._comparison = (None, None), None
        for watch in self.monitor.watches if self.monitor else ():
            watch.begin(Mark(self._state.progress.step, self._position()), afresh=afresh)

    def _position(self) -> dict[str, int]:
        return {} if self._stream is None else dict(self._state.progress.position_in(self._stream))
