"""What every schedule does first: register its rows with the run, and train on earlier holdouts."""

from typing import Any

from monolith_torch.data.dataset import Dataset
from monolith_torch.training.progress.holdout import Holdout
from monolith_torch.training.trainer import Trainer


def register_rows(trainer: Trainer, data: Dataset) -> Dataset:
    """Record the rows in the run's progress, and return the data as the run reads it."""
    data = trainer._state.viewed(data)
    trainer._state.progress.meet(data, trainer._seed)
    return data


def holdout_of(trainer: Trainer) -> Holdout:
    return Holdout(trainer._state, trainer._checkpoints.folder.root if trainer._checkpoints else None)


def catch_up(
    trainer: Trainer,
    store: Holdout,
    negative_rate: float,
    seed: int,
    epochs: int,
    data: Dataset | None = None,
    **options: Any,
) -> bool:
    """Train on the rows that earlier runs held out, except those in `data`. False if that was stopped."""

    def fit(rows: Dataset) -> bool:
        return not trainer.fit(rows.sample_negatives(negative_rate, seed), epochs, **options).stopped

    return store.train_on_owed(fit, epochs, but=data)
