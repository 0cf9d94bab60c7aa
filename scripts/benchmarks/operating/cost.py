"""Training speed with the guard, over that without it in the same round.

That ratio is noisy on a shared machine, so the time within the guard is measured too.
"""

import functools
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch

import monolith_torch as mt
from monolith_torch.training.guard.guard import Guard
from scripts.benchmarks.operating.played import Played, raw_rows
from scripts.benchmarks.speed.timing import in_turn, seconds_of


class Stopwatch:
    """A call within another counts once."""

    def __init__(self) -> None:
        self.seconds, self._depth = 0.0, 0

    def around(self, call: Callable) -> Callable:
        @functools.wraps(call)
        def timed(*arguments: object) -> object:
            started, self._depth = time.perf_counter(), self._depth + 1
            result = call(*arguments)
            self._depth -= 1
            self.seconds += 0 if self._depth else time.perf_counter() - started
            return result

        return timed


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
            trainer, stopwatch.seconds = mt.Trainer(mt.models.DeepFM(features), **options), 0.0
            seconds = seconds_of(train, trainer)
        shares.extend([stopwatch.seconds / seconds] * guard)
        return seconds

    stopwatch, shares = Stopwatch(), list[float]()
    for hook in ("on_start", "on_step", "is_due", "on_due", "review", "on_end"):
        setattr(Guard, hook, stopwatch.around(getattr(Guard, hook)))

    for work in works:
        contestants = {name: functools.partial(timed, name == "with") for name in ("with", "without")}
        seconds = in_turn(contestants, [work] * (int(rounds) + 1))
        low, median, high = np.percentile(np.divide(seconds["without"], seconds["with"]), [25, 50, 75])
        speed = 1e6 / np.median(seconds["without"])
        print(f"{work}: {median:.3f} (quartiles {low:.3f} and {high:.3f}) of {speed:,.0f} a second")
        print(f"    {np.median(shares):.1%} of the time is spent in the guard")
        shares.clear()
