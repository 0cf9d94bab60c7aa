"""A small log with columns to spare, and runs on some of them."""

import numpy as np
import pandas as pd
import torch

import monolith_torch as mt
from tests.training.runs import trainer_of


def _log(count=1200):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({name: random.integers(1, 9, count) for name in ("user", "item", "city", "seen")})
    rows["price"], rows["age"] = random.lognormal(size=count), random.normal(500, 50, count)
    rows["text"], rows["time"] = list(random.normal(size=(count, 3))), 1.7e9 + np.arange(count)
    logits = rows.user % 2 + 3 * (rows.city % 2) + (rows.age - 500) / 30 + 3 * (rows.seen % 2) - 3.5
    rows["click"] = (random.logistic(size=count) < logits).astype(int)
    return rows.assign(buy=(rows.item > 5).astype(int), stars=rows.user % 3, spent=100 * rows.price + 7)


ROWS = _log()


def features(**own):
    return mt.Features(**{"ids": ["user", "item"], "numbers": ["price"], "labels": ["click"], **own})


def data_of(given, rows=ROWS):
    return mt.data.frame(rows, features=given)


def trained(folder, build, given, rows=ROWS[:600], **options):
    torch.manual_seed(0)
    trainer = trainer_of(build(given), **{"optimizer": {"dense": {"lr": 0.02}}, **options})
    trainer.fit(data_of(given, rows)).save(folder)
    return trainer


def warmed(folder, build, given, /, **options):
    torch.manual_seed(1)
    return trainer_of(build(given), warm_start=folder, **options)


def outputs(trainer, rows=ROWS[-50:]):
    """For each label."""
    with torch.no_grad():
        batch = next(iter(data_of(trainer.features, rows).batches(len(rows))))
        tasks = mt.tasks.Tasks(trainer.features)
        return tasks.split(trainer.model.eval()(batch).reshape(len(rows), -1))


def assert_same_outputs(new, old, rows=ROWS[-50:]):
    found, expected = outputs(new, rows), outputs(old, rows)
    shared = found.keys() & expected.keys()
    assert shared
    for label in shared:
        torch.testing.assert_close(
            found[label], expected[label], rtol=1e-5, atol=1e-5 * max(1, expected[label].abs().max().item())
        )
