"""A small world that is quick to learn, and runs on it."""

import functools

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

import monolith_torch as mt
from monolith_torch.checkpoint.versions.holds import Holds
from monolith_torch.data.datasets.synthetic import World
from tests.guard.played import Played, raw_rows

DATA = mt.data.synthetic(200_000, world=World(users=100, items=50, new_items_a_day=0, drift_days=1e9))
FEATURES, HISTORY = DATA.features, 20_000


@functools.cache
def _all():
    return raw_rows(DATA)


def rows(start, stop):
    """By thousands, from the end of history."""
    return _all().slice(HISTORY + 1000 * start, 1000 * (stop - start))


def history():
    return DATA.head(HISTORY)


def frame(table):
    return mt.data.frame(table.to_pandas(), features=FEATURES)


def played(*parts, **options):
    return Played(FEATURES, *parts, **options)


def trainer_of(run_dir, model=None, **options):
    torch.manual_seed(0)
    model = model or mt.models.DeepFM(FEATURES, dim=4, hidden=[8])
    return mt.Trainer(model, **{"run_dir": run_dir, "batch_size": 1000, "progress": False} | options)


def scores(model):
    return model.predict(rows(175, 180))


def auc(model):
    return roc_auc_score(rows(175, 180)["click"], scores(model))


def same(model, other):
    return np.array_equal(scores(model), scores(other))


def hold_of(run_dir):
    return Holds(run_dir).current()


class Each(mt.callbacks.Callback):
    def __init__(self, act):
        self.act = act

    def on_step(self, trainer, step):
        self.act(trainer)
