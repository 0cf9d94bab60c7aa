"""One variant with one seed, and its result."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from monolith_torch.cli.commands.experiment import ExperimentConfig
from monolith_torch.cli.sections.model import build_model
from monolith_torch.data import Dataset
from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.training.trainer import Trainer


@dataclass(frozen=True)
class TrialResult:
    """`metrics` go into the table beside `auc`. `curve` is the AUC by `unit`, such as "epoch"."""

    auc: float
    metrics: dict[str, float] = field(default_factory=dict)
    curve: list[float | None] = field(default_factory=list)
    unit: str = ""


@dataclass(frozen=True)
class ExperimentTrial:
    """`folder` is empty, and lasts as long as the trial."""

    config: ExperimentConfig
    data: Dataset
    seed: int
    folder: Path

    def __post_init__(self) -> None:
        if len(self.data.features.labels) != 1:
            raise InputError("an experiment needs data with exactly one label")

    def trainer(self, features: Features | None = None, per_feature: Any = None, **options: Any) -> Trainer:
        """A new model and its trainer, as `monolith-torch train` would make them."""
        config, features = self.config, features or self.data.features
        table = dataclasses.replace(config.table, per_feature=per_feature or config.table.per_feature)
        torch.manual_seed(self.seed)
        return Trainer(
            build_model(config.model, table, features, self.seed),
            optimizer=dataclasses.asdict(config.optimizer),
            batch_size=config.batch_size,
            clip_norm=config.clip_norm,
            device=config.device,
            features=features,
            seed=self.seed,
            progress=False,
            **options,
        )

    def sampled(self, data: Dataset) -> Dataset:
        return data.sample_negatives(self.config.data.negative_rate, self.seed)


def size_of(trainer: Trainer) -> dict[str, float]:
    return {"rows": sum(table["rows"] for table in trainer.metrics["tables"].values())}
