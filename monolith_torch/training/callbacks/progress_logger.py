"""Showing a run as it goes: a progress bar or, with no terminal, log lines."""

import logging
import time
from typing import TYPE_CHECKING

from tqdm.auto import tqdm

from monolith_torch.metrics.figures import flattened
from monolith_torch.tasks import Tasks
from monolith_torch.tasks.evaluation import Evaluation
from monolith_torch.training.callbacks.callback import Callback, Stage, Step
from monolith_torch.training.run_state import RunState

if TYPE_CHECKING:
    from monolith_torch.training.trainer import Trainer

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 1.0
_LOG_SECONDS = 10.0
_RUNNING_EXAMPLES = 20_000


class ProgressLogger(Callback):
    """Shows running metrics of the leader's latest examples, each scored before it was trained on."""

    def __init__(self, state: RunState, has_bar: bool) -> None:
        self._state, self._has_bar = state, has_bar and state.workers.is_leader

    def on_start(self, trainer: "Trainer", stage: Stage) -> None:
        hidden = None if self._has_bar else True
        self._bar = tqdm(
            desc=stage.name, total=stage.examples, unit=" examples", unit_scale=True, disable=hidden
        )
        self._stage, self._examples, self._tasks = stage, 0, Tasks(self._state.features)
        self._running = Evaluation.running(self._tasks)
        self._figures: dict[str, float] = {}
        self._reported = self._logged = time.monotonic()

    def skip(self, examples: int) -> None:
        self._bar.update(examples)

    def on_step(self, trainer: "Trainer", step: Step) -> None:
        self._bar.update(step.examples)
        self._examples += step.examples
        if step.batch is not None and step.outputs is not None:
            self._running.add(step.outputs, step.batch)

    def is_due(self, step: int) -> bool:
        return time.monotonic() - self._reported >= _REPORT_SECONDS

    def on_due(self, trainer: "Trainer") -> None:
        self._reported = now = time.monotonic()
        latest = flattened(self._running.compute())
        if self._stage.stream is not None:
            latest["lag"] = self._state.lag
        trainer.log({f"train/{name}": value for name, value in latest.items()})
        self._figures |= latest
        shown = ", ".join(
            f"{name} {value:{'.4f' if name != 'lag' else ',.0f'}}" for name, value in self._figures.items()
        )
        self._bar.set_postfix_str(shown)
        if self._bar.disable and now - self._logged >= _LOG_SECONDS:
            self._logged = now
            logger.info("%s: %s examples, %s", self._stage.name, f"{self._examples:,}", shown)
        # A request's action may come long after it.
        if self._running.examples >= _RUNNING_EXAMPLES and not self._running.open_requests:
            self._running = Evaluation.running(self._tasks)

    def on_end(self, trainer: "Trainer") -> None:
        self.on_due(trainer)

    def teardown(self, trainer: "Trainer") -> None:
        self._bar.close()
