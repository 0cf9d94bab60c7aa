"""MovieLens 1M in time order: one pass, and the last fifth scored with histories moving on."""

import time

import pandas as pd
import torch

import monolith_torch as mt


def main(path: str, seeds: str = "3") -> None:
    data = mt.data.movielens(path, group="user_id")
    train, test = data.split_by_time(0.8)
    recent = mt.features.History("recent", key="user_id", of=["movie_id", "liked"])
    models = {
        "DeepFM": lambda: mt.models.DeepFM(data.features),
        "DIN": lambda: mt.models.DIN(data.features),
        "DIN, a minute's delay": lambda: mt.models.DIN(data.features.plus(delay="1m")),
        "DIN, an hour's delay": lambda: mt.models.DIN(data.features.plus(delay="1h")),
        "DeepFM with the history": lambda: mt.models.DeepFM(data.features.plus(ids=[recent])),
    }
    for build in models.values():  # so that no kernel is compiled or loaded on the clock
        mt.Trainer(build(), progress=False).fit(train.head(5000))
    rows = []
    for seed in range(int(seeds)):
        for name, build in models.items():
            torch.manual_seed(seed)
            trainer, started = mt.Trainer(build(), progress=False), time.perf_counter()
            speed = len(train) / (trainer.fit(train) and time.perf_counter() - started)
            figures = trainer.evaluate(test)
            rows.append(
                {"model": name, "seed": seed, "speed": speed} | {k: figures[k] for k in ("auc", "gauc")}
            )
    table = pd.DataFrame(rows)
    table["of DeepFM's"] = table.speed / table.groupby("seed").speed.transform("first")
    print(
        table.drop(columns="seed")
        .groupby("model", sort=False)
        .agg(["median", "min", "max"])
        .round(4)
        .to_string()
    )
