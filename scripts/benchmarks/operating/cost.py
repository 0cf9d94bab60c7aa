"""Training speed with the guard, over that without it.

Whole runs differ by more than that on a shared machine. So within one run the guard is on for a turn of
steps and off for the next, and each turn is compared with its neighbour.
"""

import tempfile
import time

import numpy as np

import monolith_torch as mt
from tests.guard.played import Played, raw_rows

_TURN = 32  # steps, as between two reviews


class Turns(mt.callbacks.Callback):
    def on_start(self, trainer: mt.Trainer, stage: mt.callbacks.Stage) -> None:
        self._monitor, self.times = trainer._guard.monitor, [time.perf_counter()]

    def on_step(self, trainer: mt.Trainer, step: mt.callbacks.Step) -> None:
        if step.number % _TURN == 0:
            trainer._guard.review()
            self.times.append(time.perf_counter())
            trainer._guard.monitor = self._monitor if len(self.times) % 2 else None


def main(path: str, runs: str = "10") -> None:
    movies, synthetic = mt.data.movielens(path).in_time_order(), mt.data.synthetic(1_000_000)
    stream = Played(synthetic.features, raw_rows(synthetic))
    works = {
        "MovieLens, a batch pass": (movies.features, lambda trainer: trainer.fit(movies)),
        "Synthetic, online with no broker": (
            stream.features,
            lambda trainer: trainer.fit_online(stream, drain=True),
        ),
    }
    for work, (features, train) in works.items():
        pairs = []
        for _ in range(int(runs)):
            with tempfile.TemporaryDirectory() as run_dir:
                # The few early snapshots of a stream would weigh on so short a run.
                options = {"run_dir": run_dir, "sync_every": "1s", "snapshot_every": None, "progress": False}
                train(mt.Trainer(mt.models.DeepFM(features), callbacks=[turns := Turns()], **options))
            seconds = np.diff(turns.times)[2:]
            pairs += zip(seconds[::2], seconds[1::2], strict=False)
        watched, plain = np.transpose(pairs)
        ratios = f"median {np.median(plain / watched):.3f}, {plain.sum() / watched.sum():.3f} in all"
        print(f"{work}: {ratios}, over {len(pairs)} pairs of turns")
