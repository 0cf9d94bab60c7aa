"""The metrics of an online pass, in which each batch is scored before it is trained on."""

from typing import TYPE_CHECKING

from monolith_torch.tasks.evaluation import Evaluation
from monolith_torch.training.callbacks.callback import Callback, Stage, Step
from monolith_torch.training.run_state import RunState

if TYPE_CHECKING:
    from monolith_torch.training.trainer import Trainer


class OnlineMetrics(Callback):
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._evaluation: Evaluation | None = None

    def on_start(self, trainer: "Trainer", stage: Stage) -> None:
        tasks, metrics = self._state.train_step.tasks, self._state.metrics
        self._evaluation = None if stage.stream is None else Evaluation.of_steps(tasks, metrics)

    def on_step(self, trainer: "Trainer", step: Step) -> None:
        if self._evaluation is not None and step.batch is not None and step.outputs is not None:
            self._evaluation.add(step.outputs, step.batch)

    def on_end(self, trainer: "Trainer") -> None:
        self.report()

    def report(self) -> None:
        """Merge the workers' metrics into the run's results. Every worker calls this."""
        if self._evaluation is not None:
            state = self._state
            merged = Evaluation.merged(state.workers.gather(self._evaluation))
            state.results["online"] = merged.result() | {"lag": state.lag}
