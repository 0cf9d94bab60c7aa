"""What narrow rows cost in AUC, with default settings."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from sklearn.metrics import roc_auc_score

import monolith_torch as mt

SEEDS = range(3)


def auc_lost(path: Path, trained: str, served: str) -> list[str]:
    """Against float32 throughout, with the same seed and split."""
    train, test = mt.data.movielens(path).split_randomly(0.8)
    rows = pa.concat_tables(test.raw())
    labels = test.features.encode(rows)[test.features.labels[0]]

    def auc(seed: int, trained: str, served: str) -> float:
        torch.manual_seed(seed)
        model = mt.models.DeepFM(train.features, table={"precision": trained})
        with tempfile.TemporaryDirectory() as folder:
            mt.Trainer(model, run_dir=folder, sync_every="1h", sync_precision=served, progress=False).fit(
                train
            )
            with mt.load(folder, follow=True) as replica:
                return roc_auc_score(labels, replica.predict(rows))

    exact, narrow = np.array(
        [[auc(seed, "float32", "float32"), auc(seed, trained, served)] for seed in SEEDS]
    ).T
    return [trained, served, f"{narrow.mean():.5f}", f"{exact.mean():.5f}", f"{(exact - narrow).max():.5f}"]
