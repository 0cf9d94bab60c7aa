"""A log with a label of every kind."""

import numpy as np
import pandas as pd
import torch

import monolith_torch as mt
from monolith_torch.features import Label

MIX = [
    "click",
    Label("liked", column="stars", at_least=4),
    Label("watch", kind="regression", given="click"),
    Label("size", kind="multiclass", classes=["S", "M", "L"]),
]


def log(rows=4000):
    """`taste` has the deviation 1, and 0.4 of that is noise."""
    traits, random = np.random.default_rng(0).normal(size=(4, 40)), np.random.default_rng(1)
    user, item = random.integers(40, size=(2, rows))
    known = traits[0, user] + traits[1, item]
    taste = 0.92 * (known - known.mean()) / known.std() + 0.4 * random.normal(size=rows)
    return pd.DataFrame(
        {
            "user": user,
            "item": item,
            "taste": taste,
            "click": random.random(rows) < 1 / (1 + np.exp(1.5 - traits[2, user] - traits[3, item] - known)),
            "stars": np.clip(np.round(3 + taste), 1, 5).astype(int),
            "watch": 40_000 + 10_000 * taste,
            "size": np.array(["S", "M", "L"])[np.digitize(taste, [-0.3, 1.2])],
            "w": random.uniform(0.5, 1.5, rows),
        }
    )


def dataset(frame, labels, **options):
    return mt.data.frame(frame, ids=["user", "item"], labels=labels, **options)


def trained(data, kind=mt.models.DeepFM, epochs=1, **options):
    torch.manual_seed(0)
    return mt.Trainer(kind(data.features), **{"batch_size": 100, "progress": False, **options}).fit(
        data, epochs
    )


@torch.no_grad()
def predictions(trainer, data):
    outputs = trainer.model.eval()(next(iter(data.batches(len(data))))).view(len(data), -1)
    return {name: each.numpy() for name, each in mt.tasks.Tasks(data.features).predict(outputs).items()}
