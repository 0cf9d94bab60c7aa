"""Every variant of an experiment, with every seed."""

import itertools
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from monolith_torch.cli.commands.experiment import configure
from monolith_torch.cli.experiments.collisions import collisions
from monolith_torch.cli.experiments.online import failure, sync
from monolith_torch.cli.experiments.results import Results
from monolith_torch.cli.experiments.trial import Trial, TrialResult, size_of
from monolith_torch.cli.settings import checked, given
from monolith_torch.data import Dataset
from monolith_torch.errors import InputError
from monolith_torch.training import schedules


def schedule(trial: Trial) -> TrialResult:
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


def run(arguments: Sequence[str]) -> Results:
    experiment = configure(arguments)
    folder = Path(experiment.run_dir).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    # All are composed first, so that a mistake in the last does not show after hours.
    cells = itertools.product((experiment.columns or {"": ""}).items(), experiment.variants.items())
    configs = {
        (variant, column): configure([*arguments, *own.split(), *shared.split()])
        for (column, shared), (variant, own) in cells
    }
    outcomes: dict[tuple[str, str, int], TrialResult] = {}
    loaded: dict[str, Dataset] = {}
    for (cell, config), seed in itertools.product(configs.items(), experiment.seeds):
        if (key := repr(config.data)) not in loaded:
            loaded = {key: config.data.load().in_time_order()}
        settings = dict(config.protocol)
        protocol = _PROTOCOLS[name := settings.pop("name")]
        with tempfile.TemporaryDirectory() as scratch:
            trial = Trial(config, loaded[key], seed, Path(scratch))
            outcomes[*cell, seed] = outcome = protocol(trial, **checked(protocol, settings, "protocol", name))
        print(f"{', '.join(filter(None, cell))}, seed {seed}: AUC {outcome.auc:.4f}", file=sys.stderr)
    results = Results(f"{experiment.title}: {Path(loaded[key].name).name}", outcomes)
    results.save(folder)
    return results
