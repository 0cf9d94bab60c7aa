"""Scoring each epoch, stopping early, and going back to the best epoch's model."""

import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from monolith_torch.checkpoint.run_folder import RunFolder
from monolith_torch.checkpoint.snapshots import snapshot_log
from monolith_torch.data.dataset import Dataset
from monolith_torch.errors import InputError, check_count
from monolith_torch.metrics.figures import Figures, flattened, in_words, nested_if_several
from monolith_torch.training.callbacks.callback import Callback, Epoch, Step
from monolith_torch.training.callbacks.learning_curve import LearningCurve
from monolith_torch.training.run_state import RunState

if TYPE_CHECKING:
    from monolith_torch.training.trainer import Trainer

logger = logging.getLogger(__name__)

_TRAINING_SAMPLE = 50_000


@dataclass(frozen=True)
class Monitored:
    """The metrics that early stopping follows: each a label, a name, and 1 if lower is better or -1."""

    figures: list[tuple[str, str, int]]

    @classmethod
    def named(
        cls, monitor: str | None, directions: dict[str, dict[str, bool | None]], key: str = "monitor"
    ) -> "Monitored":
        """`directions` says of each label's metrics whether higher is better."""
        known = [
            (label, name, -1 if is_higher else 1)
            for label, by_name in directions.items()
            for name, is_higher in by_name.items()
            if is_higher is not None
        ]
        if monitor is None:
            # The loss rises as soon as a model overfits, and changes even when accuracy does not.
            by_label = ([each for each in known if each[0] == label] for label in directions)
            chosen = [max(own, key=lambda each: each[1] == "logloss") for own in by_label if own]
        else:
            chosen = [each for each in known if monitor in (each[1], f"{each[0]}/{each[1]}")]
        if not chosen:
            names = ", ".join(dict.fromkeys(name for _, name, _ in known))
            raise InputError(f"{key}={monitor!r} must be one of {names}, or LABEL/METRIC")
        return cls(chosen)

    def of(self, metrics: Figures) -> float:
        """One value, for which lower is better. Several metrics combine by their geometric mean."""
        found = [(v, sign) for label, name, sign in self.figures if (v := metrics[label][name]) is not None]
        if not found:
            label, name, _ = self.figures[0]
            raise InputError(
                f"the validation rows give no {name} for {label!r}: they are too few or too alike"
            )
        if len(self.figures) == 1:
            return found[0][0] * found[0][1]
        return math.exp(sum(sign * math.log(max(value, 1e-12)) for value, sign in found) / len(found))


@dataclass(frozen=True)
class ValidationPlan:
    """What one `fit` asks for."""

    train: Dataset
    held_out: Dataset
    monitored: Monitored
    patience: int | None

    @property
    def key(self) -> str:
        """Scores under different keys cannot be compared."""
        return f"{len(self.held_out)} {self.monitored.figures}"


class Validation(Callback):
    """Scores each epoch, and restores the best one when `patience` is set.

    The best model so far is kept as a pinned snapshot, taken when another epoch is about to follow it. A
    trainer with no folder uses a temporary one.
    """

    _epochs: list[dict[str, Any]]

    def __init__(self, state: RunState, score: Callable[..., Figures], folder: RunFolder | None) -> None:
        self._state, self._score, self._folder = state, score, folder
        self._temporary: tempfile.TemporaryDirectory | None = None
        self._plan: ValidationPlan | None = None
        self._begin_curve()

    @property
    def curve(self) -> LearningCurve | None:
        return LearningCurve(list(self._epochs), self._kept) if self._epochs else None

    @property
    def results(self) -> dict[str, Any]:
        """The validation metrics of the current model, for `metrics.json`."""
        if not self._epochs or self._step != self._state.progress.step:
            return {}
        [kept] = (each for each in self._epochs if each["epoch"] == self._kept)
        return {"epoch": self._kept, "validation": nested_if_several(kept["validation"])}

    @contextmanager
    def planned(
        self, train: Dataset, held_out: Dataset | None, patience: int | None, monitor: str | None
    ) -> Iterator[None]:
        """Set up validation for the duration of one `fit`."""
        state, before, plan = self._state, self._plan, None
        if patience is not None:
            check_count("patience", patience)
        if held_out is not None:
            if not (held_out := state.progress.coverage.unseen(state.for_scoring(held_out))):
                raise InputError("the run has trained on all of the validation rows")
            monitored = Monitored.named(monitor, state.evaluation().directions)
            plan = ValidationPlan(train, held_out, monitored, patience)
        elif patience is not None or monitor is not None:
            raise InputError(f"{'monitor' if patience is None else 'patience'} needs validation")
        self._plan = plan
        try:
            yield
        finally:
            self._plan = before

    def on_epoch_start(self, trainer: "Trainer", epoch: Epoch) -> None:
        if epoch.number == 1 or self._step != trainer.step or not self._is_comparable:
            self._begin_curve()
        elif self._plan and self._plan.patience and self._kept == self._best["epoch"]:
            self._state.pinned_step = trainer.step
            trainer.save(None if self._folder else self._home())

    def on_step(self, trainer: "Trainer", step: Step) -> None:
        if self._plan is None:
            self._state.pinned_step = None

    def on_epoch_end(self, trainer: "Trainer", epoch: Epoch) -> None:
        if (plan := self._plan) is None:
            return
        figures = self._score(plan.held_out)
        on_train = self._score(_sample(plan.train, len(plan.held_out)), seen=())
        epoch.validation, epoch.monitored = nested_if_several(figures), plan.monitored.of(figures)
        if not self._is_comparable:
            self._begin_curve()
        row = {"epoch": epoch.number, "monitored": epoch.monitored, "train": on_train, "validation": figures}
        self._epochs = [*(each for each in self._epochs if each["epoch"] < epoch.number), row]
        self._key, self._step, self._kept = plan.key, trainer.step, epoch.number
        since_best = len(self._epochs) - 1 - self._epochs.index(self._best)
        epoch.is_last |= plan.patience is not None and since_best >= plan.patience
        trainer.log(flattened(figures, "validation/"))
        logger.info("Epoch %d: validation %s", epoch.number, in_words(epoch.validation))

    def conclude(self) -> None:
        """Restore the best epoch's model, after all callbacks have ended the last epoch."""
        state, step = self._state, self._state.pinned_step
        if self._plan and self._plan.patience and step is not None and self._best["epoch"] != self._kept:
            home = self._home()
            if snapshot := state.workers.on_leader(lambda: snapshot_log(home).of_step(step)):
                state.rewind(snapshot)
                self._kept = self._best["epoch"]
                logger.info("Going back to the model of epoch %d, which was the best.", self._kept)
            else:
                logger.warning("%s lacks the best epoch's snapshot, so the last epoch's model stays.", home)
        state.pinned_step = None

    def on_end(self, trainer: "Trainer") -> None:
        if self._plan and self._folder and trainer.is_leader and (curve := self.curve):
            curve.save(self._folder)

    def state_dict(self) -> dict[str, Any]:
        state = {"epochs": self._epochs, "key": self._key, "step": self._step, "kept": self._kept}
        return state | {"pinned": self._state.pinned_step} if self._epochs else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epochs, self._key, self._step = state["epochs"], state["key"], state["step"]
        self._kept, self._state.pinned_step = state["kept"], state["pinned"]

    @property
    def _best(self) -> dict[str, Any]:
        return min(self._epochs, key=lambda each: each["monitored"])

    @property
    def _is_comparable(self) -> bool:
        return self._plan is not None and self._plan.key == self._key

    def _begin_curve(self) -> None:
        self._epochs = []
        # The step of the last score, and the epoch whose model stood then.
        self._key, self._step, self._kept, self._state.pinned_step = "", -1, 0, None

    def _home(self) -> str:
        if self._folder:
            return self._folder.home.url
        self._temporary = self._temporary or tempfile.TemporaryDirectory(prefix="monolith-best-")
        return self._state.workers.gather(self._temporary.name)[0]


def _sample(data: Dataset, rows: int) -> Dataset:
    """The same training rows after each epoch, from all over the data."""
    rows = min(rows, _TRAINING_SAMPLE)
    if data.is_shuffled or len(data) <= rows:
        return data.head(rows)
    keep = np.zeros(len(data), bool)
    keep[:: len(data) // rows] = True
    return data._where(keep)
