"""An experiment's settings: those of `train` that decide a model's quality, and what to vary."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, OmegaConf

from monolith_torch.cli.arguments import for_hydra
from monolith_torch.cli.commands.train import OptimizerConfig
from monolith_torch.cli.sections.data import DataConfig
from monolith_torch.cli.sections.model import TableOptions
from monolith_torch.cli.sections.schedule import ScheduleConfig


@dataclass
class ExperimentsConfig:
    """A variant is a name and its overrides. With `columns`, each variant is run with each of those too.

    `protocol` has the `name` of what is done with a model, and the arguments of that.
    """

    run_dir: str = MISSING
    title: str = MISSING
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


_DEFAULTS = [
    "experiment_keys",
    {"data": "files"},
    {"model": "deepfm"},
    {"table": "collisionless"},
    {"optimizer": "adagrad"},
    {"schedule": "batch"},
    {"experiment": MISSING},
]
ConfigStore.instance().store("experiment_keys", ExperimentsConfig)
ConfigStore.instance().store("experiments", {"defaults": [*_DEFAULTS, "_self_"]})


def configure(arguments: Sequence[str]) -> ExperimentsConfig:
    with initialize_config_module("monolith_torch.configs", version_base="1.3"):
        return cast(ExperimentsConfig, OmegaConf.to_object(compose("experiments", for_hydra(arguments, {}))))
