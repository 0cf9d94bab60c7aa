"""A small log with every kind of label, and a metric from outside the package."""

import numpy as np
import pandas as pd

import monolith_torch as mt

TIME = mt.features.Label("time", kind="regression")


def log_of(rows, seed=0):
    random = np.random.default_rng(seed)
    user, item = random.integers(30, size=rows), random.integers(40, size=rows)
    columns = {
        "user": user,
        "item": item,
        "country": random.choice(np.array(["007", "NA", "Côte d'Ivoire", None]), rows),
        "w": random.choice([0.5, 3], rows),
        "ts": 1_700_000_000 + random.permutation(rows),
        "click": (random.random(rows) < 0.1 + item / 60).astype(int),
        "time": np.where(
            random.random(rows) < 0.1, np.nan, 1000 + 10 * item + random.normal(size=rows)
        ).round(1),
        "size": np.array(["S", "M", "L"])[user // 14],
    }
    return pd.DataFrame(columns)


class LargestMiss(mt.metrics.Metric):
    name, higher_is_better, kinds = "largest_miss", False, ("binary", "regression")

    def __init__(self, scale=1.0):
        self.scale, self.misses = scale, []

    def update(self, scored):
        self.misses = [max([*self.misses, np.abs(scored.predictions - scored.targets).max()])]

    def merge(self, other):
        self.misses += other.misses

    def compute(self):
        return self.scale * max(self.misses) if self.misses else None
