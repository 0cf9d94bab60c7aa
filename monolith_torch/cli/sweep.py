"""A `--multirun` of `train`: what each trial tells the sweeper, and the table of all trials."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import ListConfig

from monolith_torch.errors import InputError

if TYPE_CHECKING:
    from monolith_torch.tasks.evaluation import Evaluation

# Of `metrics.json`, the best to choose by first. The test rows should be left for the final figure.
_SCORED_ON = ("validation", "online", "test")
_TRIALS_SHOWN = 10
_LONG_FLOAT = r"^(-?\d+\.0*\d{3})\d{6,}"  # a sampled value has 16 digits


class Score(NamedTuple):
    """`loss` is the objective, turned so that less is better. `figures` are named as `validation/auc` is."""

    loss: float = math.inf
    figures: Mapping[str, float] = {}


def scorer(evaluation: "Evaluation", objective: str | None, monitor: str | None) -> Callable[[Any], Score]:
    """What scores a run by its `metrics.json`. A mistyped objective is refused now, before any training."""
    from monolith_torch.metrics.figures import flattened
    from monolith_torch.training.callbacks.validation import Monitored

    directions, chosen = evaluation.directions, list[tuple[str, str, int]]()
    if objective or any(each is not None for own in directions.values() for each in own.values()):
        chosen = Monitored.named(
            objective or monitor, directions, "objective" if objective else "monitor"
        ).figures

    def score(metrics: Mapping[str, Any]) -> Score:
        if (part := next((each for each in _SCORED_ON if each in metrics), None)) is None:
            return Score()
        figures: dict[str, dict[str, Any]] = {label: {} for label in directions}
        for label, name, _ in chosen:
            figures[label][name] = (metrics[part][label] if len(figures) > 1 else metrics[part]).get(name)
        shown = flattened(figures, f"{part}/")
        return Score(Monitored(chosen).of(figures), shown) if shown else Score()

    return score


class Trial(NamedTuple):
    """`folder` is the sweep's, in which each trial has a run of its own."""

    folder: str
    score: Score


def job_folder(run_dir: str) -> str:
    """Each job of a multirun has a numbered folder in `run_dir`."""
    return f"{run_dir.rstrip('/')}/{HydraConfig.get().job.num}" if is_multirun() else run_dir


def is_multirun() -> bool:
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def is_search() -> bool:
    """Whether a sweeper chooses the trials by their results, as Optuna's does."""
    return is_multirun() and HydraConfig.get().runtime.choices["hydra/sweeper"] != "basic"


def search_sign() -> int:
    """The sweeper gets the loss, or minus the loss, so it seeks the better model in either `direction`."""
    direction = HydraConfig.get().sweeper.get("direction")
    if isinstance(direction, ListConfig):
        raise InputError("a search has one objective, so hydra.sweeper.direction cannot be a list")
    return -1 if str(direction).endswith("maximize") else 1


@dataclass
class Sweep:
    """The trials that ran in this process."""

    trials: list[tuple[int, dict[str, str], Trial]] = field(default_factory=list)
    is_search: bool = False

    def record(self, trial: Trial) -> float:
        """Returns the value for the sweeper."""
        pairs = (each.lstrip("+").partition("=") for each in HydraConfig.get().overrides.task)
        # Kafka's settings may hold a password.
        keys = {key: value for key, _, value in pairs if not key.startswith("kafka")}
        self.trials.append((HydraConfig.get().job.num, keys, trial))
        self.is_search = is_search()
        if self.is_search and len(self._objectives) > 1:
            names = " and ".join(sorted({name for each in self._objectives for name in each}))
            raise InputError(f"a search needs one metric for all its trials, and these have {names}")
        return search_sign() * trial.score.loss

    def check(self) -> None:
        if self.is_search and not self._objectives:
            raise InputError("every trial diverged: search among lower learning rates")

    def report(self) -> None:
        """Write `trials.csv`, and show the best trials. Those with different metrics are not ranked."""
        if not self._objectives:
            return
        import pandas as pd

        from monolith_torch.data.formats.outputs import as_csv
        from monolith_torch.io import StoragePath
        from monolith_torch.metrics.figures import as_text

        is_ranked = len(self._objectives) == 1
        ordered = sorted(self.trials, key=lambda each: each[2].score.loss if is_ranked else each[0])
        numbers, keys, trials = zip(*ordered, strict=True)
        settings, figures = pd.DataFrame(keys), pd.DataFrame([trial.score.figures for trial in trials])
        varied = settings.loc[:, settings.nunique(dropna=False) > 1]
        table = pd.concat([pd.DataFrame({"trial": numbers}), varied, figures], axis=1)
        file = StoragePath(self.trials[0][2].folder) / "trials.csv"
        file.write_bytes(as_csv(table, str(file)))
        shown = table.head(_TRIALS_SHOWN).replace(_LONG_FLOAT, r"\1", regex=True)
        print("", shown.to_string(index=False, na_rep="", float_format=as_text), "", sep="\n")
        if is_ranked:
            best = f"{trials[0].folder.rstrip('/')}/{numbers[0]}"
            print(f"The best of {len(table)} trials is in {best}. trials.csv lists them all.")

    @property
    def _objectives(self) -> set[tuple[str, ...]]:
        return {tuple(trial.score.figures) for *_, trial in self.trials} - {()}
