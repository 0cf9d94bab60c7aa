"""Small training runs, and what a replica must have in common with them."""

import numpy as np
import torch

import monolith_torch as mt
from monolith_torch.features import Bag
from monolith_torch.nn.model_tables import rows_in
from monolith_torch.serving.predictor import Predictor
from monolith_torch.table.store import TableIds

FEATURES = mt.Features(["user", "item", Bag("tags")], ["price"], ["click"], "time")
FORGETFUL = {"min_count": 2, "expire_after": "3m", "per_feature": {"item": {"max_rows": 50}}}
PROBE = {"user": list(range(0, 600, 3)), "item": list(range(200)), "tags": [[1, 2]], "price": 3.0}


def clicks(part, rows=128, features=FEATURES):
    """One minute of traffic. Each part has some users of its own, so that old ones expire."""
    random = np.random.default_rng(part)
    columns = {
        "user": random.integers(0, 60, rows) + 20 * part,
        "item": random.integers(0, 200, rows),
        "tags": [f"{a}|{b}" for a, b in random.integers(0, 9, (rows, 2))],
        "price": random.random(rows) * 10,
        "time": 1.7e9 + 60 * part + np.linspace(0, 59, rows),
        **{label: random.integers(0, 2, rows) for label in features.labels},
    }
    return mt.data.frame(columns, features=features)


def new_model(features=FEATURES, dim=4, **table):
    return mt.models.DeepFM(features, dim=dim, hidden=[8], table=table)


def new_trainer(run_dir, model=None, **options):
    """By default it publishes only at the start and the end of each call to `fit`."""
    options = {"sync_every": "1h", "batch_size": 64, "progress": False} | options
    return mt.Trainer(model or new_model(), run_dir=run_dir, **options)


def following(run_dir, **options):
    """It moves only when it is refreshed."""
    return mt.load(run_dir, follow=True, poll_every="1h", **options)


def store_in(predictor_or_trainer):
    return rows_in(predictor_or_trainer.model)[0].store


def rows_of(store):
    """For each table, a dict of id to weights."""
    tables = {}
    for name in store.configs:
        ids = np.sort(store.ids(name))
        (pulled,) = store.pull([TableIds((name,), np.array([0, len(ids)]), ids)], False)
        tables[name] = dict(zip(ids.tolist(), pulled.rows.tolist(), strict=True))
    return tables


def predictions_of(trainer, data=PROBE):
    trainer.model.eval()
    with torch.no_grad():
        return Predictor(trainer.model, trainer.features, "files").predict(data)


def assert_mirrors(predictor, trainer):
    assert rows_of(store_in(predictor)) == rows_of(store_in(trainer))
    np.testing.assert_array_equal(predictor.predict(PROBE), predictions_of(trainer))


def damage(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
