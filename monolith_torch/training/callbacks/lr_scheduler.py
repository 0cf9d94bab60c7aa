"""Learning-rate schedules."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import lr_scheduler

from monolith_torch.errors import InputError
from monolith_torch.training.callbacks.callback import Callback, Epoch, Step

if TYPE_CHECKING:
    from monolith_torch.training.trainer import Trainer

_TORCHS = {name: getattr(lr_scheduler, name) for name in lr_scheduler.__all__ if name != "LRScheduler"}


class LRScheduler(Callback):
    """A callback that applies a PyTorch learning-rate scheduler to the embedding and dense optimizers.

    The schedule is saved with the run, and a resumed run continues it.

    Args:
        scheduler: The name of a class in `torch.optim.lr_scheduler`, or a class or function that takes the
            optimizer and returns a scheduler.
        every: When the scheduler steps: after each `epoch` or each `step`. `step` also keeps the batch size
            constant. `ReduceLROnPlateau` steps after each epoch, on the metric that `fit` monitors.
        **arguments: Keyword arguments for the scheduler.

    Raises:
        InputError: The name or `every` is unknown. The trainer raises it too if the scheduler rejects
            `arguments`, or if `ReduceLROnPlateau` is used without validation data.

    Example:
        ```python
        schedule = mt.callbacks.LRScheduler("CosineAnnealingLR", T_max=10)
        mt.Trainer(model, callbacks=[schedule]).fit(data, epochs=10)
        ```
    """

    scheduler: Any

    def __init__(
        self,
        scheduler: str | Callable[..., lr_scheduler.LRScheduler],
        *,
        every: str = "epoch",
        **arguments: Any,
    ) -> None:
        if isinstance(scheduler, str) and scheduler not in _TORCHS:
            raise InputError(f"there is no scheduler {scheduler!r}; there are {', '.join(_TORCHS)}")
        if every not in ("epoch", "step"):
            raise InputError(f"a scheduler's every={every!r} must be epoch or step")
        self._make = _TORCHS[scheduler] if isinstance(scheduler, str) else scheduler
        self._every, self._arguments = every, arguments

    def setup(self, trainer: "Trainer") -> None:
        self._optimizer: torch.optim.Optimizer = trainer.optimizer
        try:
            self.scheduler = self._make(trainer.optimizer, **self._arguments)
        except (TypeError, ValueError) as error:
            raise InputError(f"the scheduler cannot be built from {self._arguments}: {error}") from error
        if self._every == "step":
            trainer._state.train_step.batch_sizes.freeze()
        self._follows_validation = isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau)
        if self._follows_validation and (self._every, self.scheduler.mode) != ("epoch", "min"):
            raise InputError("ReduceLROnPlateau takes neither `every` nor `mode`: fit's `monitor` decides")

    def on_step(self, trainer: "Trainer", step: Step) -> None:
        if self._every == "step":
            self.scheduler.step()

    def on_epoch_end(self, trainer: "Trainer", epoch: Epoch) -> None:
        if self._follows_validation and epoch.monitored is None:
            raise InputError("ReduceLROnPlateau needs validation: pass it to fit")
        if self._every == "epoch":
            self.scheduler.step(*[epoch.monitored] * self._follows_validation)

    def state_dict(self) -> dict[str, Any]:
        rates = [group["lr"] for group in self._optimizer.param_groups]
        return {
            "kind": type(self.scheduler).__name__,
            "scheduler": self.scheduler.state_dict(),
            "rates": rates,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the schedule, unless the scheduler's class or the number of parameter groups differs."""
        groups = self._optimizer.param_groups
        if (state["kind"], len(state["rates"])) == (type(self.scheduler).__name__, len(groups)):
            self.scheduler.load_state_dict(state["scheduler"])
            for group, rate in zip(groups, state["rates"], strict=True):
                group["lr"] = rate
