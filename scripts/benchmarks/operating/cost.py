"""Training speed with the guard, over that without it in the same round."""

import functools
import tempfile

import numpy as np
import torch

import monolith_torch as mt
from scripts.benchmarks.operating.played import Played, raw_rows
from scripts.benchmarks.speed.timing import in_turn, seconds_of


def main(path: str, rounds: str = "15") -> None:
    movies, synthetic = mt.data.movielens(path).in_time_order(), mt.data.synthetic(1_000_000)
    stream = Played(synthetic.features, raw_rows(synthetic))
    works = {
        "MovieLens, a batch pass": (movies.features, lambda trainer: trainer.fit(movies)),
        "Synthetic, an online pass with no broker": (
            stream.features,
            lambda trainer: trainer.fit_online(stream, drain=True),
        ),
    }

    def timed(guard: bool, work: str) -> float:
        torch.manual_seed(0)
        features, train = works[work]
        with tempfile.TemporaryDirectory() as run_dir:
            options = {"run_dir": run_dir, "sync_every": "1s", "guard": guard, "progress": False}
            return seconds_of(train, mt.Trainer(mt.models.DeepFM(features), **options))

    for work in works:
        contestants = {name: functools.partial(timed, name == "with") for name in ("with", "without")}
        seconds = in_turn(contestants, [work] * (int(rounds) + 1))
        low, median, high = np.percentile(np.divide(seconds["without"], seconds["with"]), [25, 50, 75])
        speed = 1e6 / np.median(seconds["without"])
        print(f"{work}: {median:.3f} (quartiles {low:.3f} and {high:.3f}) of {speed:,.0f} a second")
