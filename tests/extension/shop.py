"""What a team would write in a package of its own: a task, a metric, a callback and a feature kind."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import monolith_torch as mt


class Poisson(mt.tasks.Task):
    kind, default_metrics = "shop_count", ("shop_deviance", "mae")

    def loss(self, outputs, targets):
        return outputs[:, 0].exp() - targets * outputs[:, 0]

    def predict(self, outputs):
        return outputs[:, 0].exp()


class Deviance(mt.metrics.MeanMetric):
    name, higher_is_better, kinds = "shop_deviance", False, ("shop_count",)

    def values(self, scored):
        seen, predicted = scored.targets, scored.predictions
        return 2 * (seen * np.log(np.maximum(seen, 1e-300) / predicted) - seen + predicted)


@dataclass(frozen=True)
class Department(mt.features.Id):
    """What a product's code begins with."""

    kind = "shop_department"

    letters: int = 1

    def encode(self, columns):
        return mt.features.to_ids([code[: self.letters] for code in columns.column(self.column).to_pylist()])


class Till(mt.callbacks.Callback):
    """Adds up the units that the run has trained on, and can end the process as a power cut would."""

    def __init__(self, report, dies_at=None):
        self.report, self.dies_at, self.units = Path(report), dies_at, 0

    def on_step(self, trainer, step):
        self.units += int(step.batch.labels[:, 1].sum())
        if step.number == self.dies_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_end(self, trainer):
        self.report.write_text(str(self.units))

    def state_dict(self):
        return {"units": self.units}

    def load_state_dict(self, state):
        self.units = state["units"]
