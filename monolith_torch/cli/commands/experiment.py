"""Train each variant of an experiment with each seed, and leave a table and a plot in run_dir.

monolith-torch experiment experiment=collisions data=movielens data.path=ml-1m.zip run_dir=runs/a
"""

from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from omegaconf import MISSING

from monolith_torch.cli.commands.train import OptimizerConfig
from monolith_torch.cli.sections.data import DataConfig
from monolith_torch.cli.sections.model import TableOptions
from monolith_torch.cli.sections.schedule import ScheduleConfig
from monolith_torch.cli.sweep import job_folder
from monolith_torch.errors import InputError


@dataclass
class ExperimentConfig:
    """The keys of `train` that decide a model's quality, and what to vary.

    Attributes:
        run_dir: The folder for the table, the plot and the CSV files, as a path or URL.
        title: The title of the plot.
        seeds: The random seeds, each of which trains every variant once.
        variants: The rows of the table, each a name and its overrides, separated by spaces.
        columns: Further names and overrides, each of which is combined with every variant.
        protocol: How a variant is trained and scored: a `name` and the arguments of that protocol.
        batch_size: The number of examples in a step, or null for the trainer's default.
        clip_norm: The largest gradient norm, or null for no clipping.
        device: The device of the dense network, such as `cpu` or `cuda`.
        data: The data set, as for `train`.
        model: The model's `_target_` and its arguments, as for `train`.
        table: The options of the embedding tables, as for `train`.
        optimizer: The optimizers, as for `train`.
        schedule: How the data is split and trained on, as for `train`.
    """

    run_dir: str = MISSING
    title: str = "Experiment"
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    variants: dict[str, str] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    protocol: dict[str, Any] = field(default_factory=lambda: {"name": "schedule"})
    batch_size: int | None = 1024
    clip_norm: float | None = None
    device: str = "cpu"
    data: DataConfig = field(default_factory=DataConfig)
    model: dict[str, Any] = field(default_factory=dict)
    table: TableOptions = field(default_factory=TableOptions)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)


def run(config: ExperimentConfig) -> None:
    if not config.variants:
        built_in = (files("monolith_torch") / "configs" / "experiment").iterdir()
        names = ", ".join(sorted(file.name.removesuffix(".yaml") for file in built_in))
        raise InputError(f"experiment needs experiment=NAME; there are {names}")
    if not config.seeds:
        raise InputError("seeds must list at least one seed")
    config.run_dir = job_folder(config.run_dir)

    from monolith_torch.cli.experiments.runner import run_experiment

    print(run_experiment(config).table())
