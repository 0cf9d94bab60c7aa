"""A window of an hour and actions within half an hour, replayed as each kind of join would give them."""

import pandas as pd
import torch

import monolith_torch as mt
from monolith_torch.data.datasets.synthetic import World

_STREAMS = {"14 days, a drift of 35": (14, 35), "2 days, a drift of 1": (2, 1)}
_JOINS = {"no delay": {}, **{emit: {"label_delay": "30m", "emit": emit} for emit in ("window", "early")}}


def main(seeds: str = "3") -> None:
    rows = []
    for stream, (days, drift_days) in _STREAMS.items():
        for rate in (1, 0.25):
            for seed in range(int(seeds)):
                data = mt.data.synthetic(days=days, world=World(seed=seed, drift_days=drift_days))
                history, later = data.sample_negatives(rate).split_by_time(0.5)
                for join, timing in _JOINS.items():
                    torch.manual_seed(seed)
                    trainer = mt.Trainer(mt.models.DeepFM(data.features), progress=False).fit(history)
                    figures = trainer.replay(later, 400, **timing).metrics
                    rows.append({"stream": stream, "rate": rate, "seed": seed, "join": join} | figures)
    table = pd.DataFrame(rows).pivot(
        index=["stream", "rate", "seed"], columns="join", values=["auc", "calibration"]
    )
    print(
        table.round(4).to_string(), table.groupby(["stream", "rate"]).mean().round(4).to_string(), sep="\n\n"
    )
