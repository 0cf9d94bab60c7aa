"""Sound data must raise no alarm: as a fast stream, as a slow one, and in a replay."""

import logging
import tempfile

import pandas as pd
import torch

import monolith_torch as mt
from tests.guard.played import Played, raw_rows


class Alarms(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += "The guard holds" in record.getMessage()


def main(path: str) -> None:
    sets = {"MovieLens": mt.data.movielens(path).in_time_order()}
    sets |= {f"synthetic, seed {seed}": mt.data.synthetic(seed=seed) for seed in range(3)}
    ways = {
        "fast stream": lambda trainer, data: trainer.fit_online(
            Played(data.features, raw_rows(data)), drain=True
        ),
        "slow stream": lambda trainer, data: trainer.fit_online(
            Played(data.features, raw_rows(data), most=64), drain=True
        ),
        "replay": lambda trainer, data: trainer.fit((parts := data.split_by_time(0.1))[0]).replay(parts[1]),
        "early replay": lambda trainer, data: trainer.fit((parts := data.split_by_time(0.1))[0]).replay(
            parts[1], label_delay="30m", emit="early"
        ),
    }
    counts: dict[str, dict[str, int]] = {}
    for name, data in sets.items():
        for way, train in ways.items():
            torch.manual_seed(0)
            logging.getLogger("monolith_torch").addHandler(alarms := Alarms())
            with tempfile.TemporaryDirectory() as run_dir:
                train(
                    mt.Trainer(
                        mt.models.DeepFM(data.features), run_dir=run_dir, sync_every="1s", progress=False
                    ),
                    data,
                )
            counts.setdefault(way, {})[name] = alarms.count
    print("Alarms", pd.DataFrame(counts).to_string(), sep="\n")
