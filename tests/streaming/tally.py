"""A run whose saved weights tell what it was trained on, how often, and with which label.

Each example has an id of its own, whose weight is the logit. Plain SGD takes that weight
from 0 to exactly 1 or -1 in one step, by its label, and a second step would take it past 1.5.
"""

import json

import numpy as np
import torch

import monolith_torch as mt
from monolith_torch.checkpoint.manifests import list_manifests
from monolith_torch.io import StoragePath
from monolith_torch.models.base_rate import Move


class Tally(mt.models.Model):
    def __init__(self, features):
        super().__init__(features, None, linear=True)
        # The weight is the whole logit.
        zeros = torch.zeros(self.tasks.width)
        self.base_rate.learn = lambda _: Move(zeros, zeros + 1, zeros, zeros, None)

    def forward(self, batch):
        return self.embed(batch)[0].stack("linear").sum(dim=1)


def tallying(run_dir, *, batch_size=50, workers=1):
    """Settings for `train`."""
    return {
        "model": "lr",
        "model._target_": "tests.streaming.tally.Tally",
        "optimizer.linear": f"{{name: sgd, lr: {2 * batch_size * workers}}}",
        "batch_size": batch_size,
        "data.ids": "[request_id]",
        "data.labels": "[click]",
        "run_dir": run_dir,
    }


def examples(numbers):
    return [{"request_id": f"r{n}", "timestamp": 1000.0 * n, "click": int(n % 3 == 0)} for n in numbers]


def metrics_of(run_dir):
    return json.loads((StoragePath(run_dir) / "metrics.json").read_bytes())


def saved_examples(run_dir):
    """How many the newest snapshot has been trained on, while the run may be going."""
    folder = StoragePath(run_dir) / "snapshots"
    while names := list_manifests(f"{run_dir}/snapshots"):
        try:
            return json.loads((folder / names[-1]).read_bytes())["summary"]["examples"]
        except FileNotFoundError:
            continue
    return 0


def check_trained_once(run_dir, records, labels=None):
    labels = np.array([record["click"] for record in records] if labels is None else labels)
    chances = mt.load(run_dir, model=Tally).predict(records)
    np.testing.assert_allclose(np.log(chances / (1 - chances)), 2.0 * labels - 1, atol=1e-3)
    assert metrics_of(run_dir)["examples"] == len(labels)
