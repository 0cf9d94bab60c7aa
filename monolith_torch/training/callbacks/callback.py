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
    """One call that trains. `name` is "batch", "replay" or "online"; only the last has a `stream`."""

    name: str
    examples: int | None = None
    stream: Source | None = None


@dataclass(frozen=True)
class Step:
    """`examples` are those of all workers. A worker that had none has no `batch` and no `outputs`."""

    number: int
    examples: int
    batch: Batch | None
    outputs: torch.Tensor | None


@dataclass
class Epoch:
    """`number` counts from 1 in each `fit`. A callback that sets `is_last` ends that `fit` early.

    At its end, `validation` has the figures, and `monitored` the one that decides, turned so that less is
    better.
    """

    number: int
    is_last: bool
    validation: dict[str, Any] | None = None
    monitored: float | None = None


class Callback:
    """Override the hooks that you need. Every worker calls each of them, but for `on_metrics`."""

    def setup(self, trainer: "Trainer") -> None:
        """The trainer has its model and optimizer, and has yet to load any snapshot."""

    def on_start(self, trainer: "Trainer", stage: Stage) -> None:
        """`fit`, `replay` or `fit_online` begins."""

    def on_epoch_start(self, trainer: "Trainer", epoch: Epoch) -> None:
        """Not again for an epoch that a resumed run has begun."""

    def on_step(self, trainer: "Trainer", step: Step) -> None:
        """The optimizer has stepped."""

    def is_due(self, step: int) -> bool:
        """For chores by the wall clock: if any worker says yes, all call `on_due` after that step.

        It is also asked while a stream is idle.
        """
        return False

    def on_due(self, trainer: "Trainer") -> None:
        pass

    def on_epoch_end(self, trainer: "Trainer", epoch: Epoch) -> None:
        """After validation. Not again for an epoch that a resumed run has ended."""

    def on_metrics(self, trainer: "Trainer", figures: Mapping[str, float]) -> None:
        """On the leader alone, with names such as "train/logloss" and "validation/auc"."""

    def on_end(self, trainer: "Trainer") -> None:
        """The call has ended or was stopped, and the run is saved."""

    def teardown(self, trainer: "Trainer") -> None:
        """After `on_end`, and after an error."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values for the snapshot. It holds the leader's."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Callbacks:
    """The user's hooks come after the trainer's own, unless one of those may take a snapshot there."""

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
        """A copy, by each callback's class and its place among those of that class."""
        states = {name: state for name, each in self._by_name.items() if (state := each.state_dict())}
        return tensor_file.from_bytes(tensor_file.to_bytes(states))

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name, each in self._by_name.items():
            if name in states:
                each.load_state_dict(states[name])
