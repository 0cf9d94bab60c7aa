"""The hooks of the training loop."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from monolith_torch.checkpoint import tensor_file
from monolith_torch.data.source import Source
from monolith_torch.errors import InputError
from monolith_torch.features.batch import Batch

if TYPE_CHECKING:
    from monolith_torch.training.trainer import Trainer


@dataclass(frozen=True)
class Stage:
    """One call of `fit`, `replay` or `fit_online`, as `Callback.on_start` receives it.

    Args:
        name: `batch` for `fit`, `replay` for `replay`, or `online` for `fit_online`.
        examples: The number of examples in the call, counting every epoch. None for a stream.
        stream: The source that an online pass reads, and otherwise None.
    """

    name: str
    examples: int | None = None
    stream: Source | None = None


@dataclass(frozen=True)
class Step:
    """One training step, as `Callback.on_step` receives it.

    Args:
        number: The number of steps that the run has taken, including this one.
        examples: The number of examples in the step, summed over all workers.
        batch: This worker's batch, or None if it had no examples in this step.
        outputs: The model's detached outputs for `batch` from before the update, `[batch, outputs]`, or
            None if there is no batch. For a retrieval model they are each example's loss, `[batch, 1]`,
            with NaN for an example that is not a positive.
    """

    number: int
    examples: int
    batch: Batch | None
    outputs: torch.Tensor | None


@dataclass
class Epoch:
    """One epoch of `fit`, as `Callback.on_epoch_start` and `Callback.on_epoch_end` receive it.

    Args:
        number: The epoch's number, counted from 1 in each call of `fit`.
        is_last: Whether `fit` ends after this epoch. Set it to True to stop early.
        validation: The validation metrics, in the form that `Trainer.evaluate` returns. None before the
            end of the epoch, or without validation data.
        monitored: The value that early stopping compares, signed so that lower is better. None whenever
            `validation` is.
    """

    number: int
    is_last: bool
    validation: dict[str, Any] | None = None
    monitored: float | None = None


class Callback:
    """The base class of hooks into the training loop. Override the hooks that you need.

    With several workers, each has its own callbacks and calls every hook except `on_metrics`.

    Example:
        ```python
        class PrintValidation(mt.callbacks.Callback):
            def on_epoch_end(self, trainer, epoch):
                print(epoch.number, epoch.validation)
        ```
    """

    def setup(self, trainer: "Trainer") -> None:
        """Called once, when the trainer has its model and optimizer and before it loads any snapshot.

        Args:
            trainer: The trainer that runs this callback.
        """

    def on_start(self, trainer: "Trainer", stage: Stage) -> None:
        """Called when `fit`, `replay` or `fit_online` begins.

        Args:
            trainer: The trainer that runs this callback.
            stage: Which of these calls it is.
        """

    def on_epoch_start(self, trainer: "Trainer", epoch: Epoch) -> None:
        """Called before each epoch of `fit`, except one that a resumed run had already begun.

        Args:
            trainer: The trainer that runs this callback.
            epoch: The epoch that begins.
        """

    def on_step(self, trainer: "Trainer", step: Step) -> None:
        """Called after each optimizer step.

        Args:
            trainer: The trainer that runs this callback.
            step: The step's number, batch and outputs.
        """

    def is_due(self, step: int) -> bool:
        """Decide whether `on_due` should run, for work that is scheduled by the wall clock.

        It is called before each step, and repeatedly while a stream is idle. If it returns True on any
        worker, all workers call `on_due` after that step.

        Args:
            step: The number of steps that the run will have taken when `on_due` is called.

        Returns:
            Whether `on_due` should run. The default is False.
        """
        return False

    def on_due(self, trainer: "Trainer") -> None:
        """Called on every worker, between two steps, when `is_due` has returned True on any of them.

        Args:
            trainer: The trainer that runs this callback.
        """

    def on_epoch_end(self, trainer: "Trainer", epoch: Epoch) -> None:
        """Called after each epoch of `fit` and its validation, except one that a resumed run had ended.

        Args:
            trainer: The trainer that runs this callback.
            epoch: The epoch that ended, with its validation metrics. Set its `is_last` to stop early.
        """

    def on_metrics(self, trainer: "Trainer", figures: Mapping[str, float]) -> None:
        """Called with each set of metrics that is logged to TensorBoard, on the leading worker only.

        Args:
            trainer: The trainer that runs this callback.
            figures: The values by name, such as `train/logloss` and `validation/auc`.
        """

    def on_end(self, trainer: "Trainer") -> None:
        """Called when `fit`, `replay` or `fit_online` has finished or was stopped, after the run is saved.

        Args:
            trainer: The trainer that runs this callback.
        """

    def teardown(self, trainer: "Trainer") -> None:
        """Called after `on_end`, and also when the call ends with an error.

        Args:
            trainer: The trainer that runs this callback.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save in each snapshot. With several workers, the leader's is saved.

        Returns:
            A dict of tensors, numbers, strings, None, lists and dicts. Any other type makes the trainer
                raise `InputError`. The default is an empty dict.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state when the run is resumed or rolled back.

        Args:
            state: What `state_dict` returned, with lists in place of tuples and with tensors on the CPU.
        """


class Callbacks:
    """Calls the trainer's own callbacks and then the user's.

    For `on_epoch_start` and `on_due` the user's come first, because the trainer's may take a snapshot there.
    """

    def __init__(self, trainer: "Trainer", own: Sequence[Callback], users: Sequence[Callback]) -> None:
        for each in users:
            if not isinstance(each, Callback):
                raise InputError(f"callbacks are instances of mt.callbacks.Callback, not {each!r}")
        self._trainer, self._own_first, self._own_last = trainer, [*own, *users], [*users, *own]
        self._voters = [each for each in self._own_last if type(each).is_due is not Callback.is_due]
        self._by_name = {type(each).__name__: each for each in own}
        seen: Counter[str] = Counter()
        for each in users:
            seen[name := type(each).__name__] += 1
            self._by_name[f"{name} {seen[name]}"] = each

    def call(self, hook: str, *arguments: Any) -> None:
        for each in self._own_last if hook == "on_epoch_start" else self._own_first:
            getattr(each, hook)(self._trainer, *arguments)

    def log(self, figures: Mapping[str, float]) -> None:
        if figures and self._trainer.is_leader:
            self.call("on_metrics", figures)

    def votes(self, step: int) -> list[bool]:
        return [each.is_due(step) for each in self._voters]

    def call_due(self, votes: Sequence[float]) -> None:
        for each, is_due in zip(self._voters, votes, strict=True):
            if is_due:
                each.on_due(self._trainer)

    def state_dict(self) -> dict[str, Any]:
        """A copy of every state, keyed by the callback's class and its position among those of that class."""
        states = {name: state for name, each in self._by_name.items() if (state := each.state_dict())}
        return tensor_file.from_bytes(tensor_file.to_bytes(states))

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name, each in self._by_name.items():
            if name in states:
                each.load_state_dict(states[name])
