"""Every variant of an experiment, with every seed."""

import functools
import itertools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from monolith_torch.cli.commands.experiment import ExperimentConfig
from monolith_torch.cli.experiments.collisions import collisions
from monolith_torch.cli.experiments.online import failure, sync
from monolith_torch.cli.experiments.results import Results
from monolith_torch.cli.experiments.trial import ExperimentTrial, TrialResult, size_of
from monolith_torch.cli.experiments.variants import variants_of
from monolith_torch.cli.settings import checked, given
from monolith_torch.data import Dataset
from monolith_torch.errors import InputError
from monolith_torch.io import StoragePath
from monolith_torch.training import schedules


def schedule(trial: ExperimentTrial) -> TrialResult:
    """What `monolith-torch train` does with schedule=batch or schedule=replay."""
    config, trainer = trial.config, trial.trainer()
    if (kind := config.schedule.kind) not in ("batch", "replay"):
        raise InputError(f"an experiment takes schedule=batch or schedule=replay, not {kind}")
    follow = getattr(schedules, kind)
    settings = checked(follow, given(config.schedule, but=("kind",)), "schedule", f"schedule={kind}")
    follow(trainer, trial.data, config.data.negative_rate, trial.seed, **settings)
    return TrialResult(trainer.metrics["test" if kind == "batch" else "online"]["auc"], size_of(trainer))


_PROTOCOLS: dict[str, Callable[..., TrialResult]] = {
    protocol.__name__: protocol for protocol in (schedule, collisions, sync, failure)
}


def run_experiment(experiment: ExperimentConfig) -> Results:
    """Run every trial, and save the results in `experiment.run_dir`."""
    # All variants are checked first, so that a mistake in the last does not show after hours.
    variants = {cell: (config, _protocol(config)) for cell, config in variants_of(experiment).items()}
    (folder := StoragePath(experiment.run_dir)).make_folder()
    outcomes: dict[tuple[str, str, int], TrialResult] = {}
    loaded: dict[str, Dataset] = {}
    for (cell, (config, protocol)), seed in itertools.product(variants.items(), experiment.seeds):
        if (key := repr(config.data)) not in loaded:
            loaded = {key: config.data.load().in_time_order()}
        with tempfile.TemporaryDirectory() as scratch:
            outcome = protocol(ExperimentTrial(config, loaded[key], seed, Path(scratch)))
        outcomes[*cell, seed] = outcome
        print(f"{', '.join(filter(None, cell))}, seed {seed}: AUC {outcome.auc:.4f}", file=sys.stderr)
    results = Results(f"{experiment.title}: {Path(loaded[key].name).name}", outcomes)
    results.save(folder)
    return results


def _protocol(config: ExperimentConfig) -> Callable[[ExperimentTrial], TrialResult]:
    settings = dict(config.protocol)
    if (name := settings.pop("name")) not in _PROTOCOLS:
        raise InputError(f"protocol.name={name} must be one of {', '.join(_PROTOCOLS)}")
    return functools.partial(_PROTOCOLS[name], **checked(_PROTOCOLS[name], settings, "protocol", name))
