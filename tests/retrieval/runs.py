"""A shop whose customers each keep to one aisle, and models of it."""

import numpy as np
import pandas as pd
import torch

import monolith_torch as mt

AISLES = 5


def purchases(rows=6000, users=100, items=60, seed=0, start=1.7e9):
    """User `n` buys the items `sku-m` of the aisle `n % 5 == m % 5`, those of a low number more often."""
    random = np.random.default_rng(seed)
    user = random.integers(users, size=rows)
    number = user % AISLES + AISLES * (items // AISLES * random.random(rows) ** 1.5).astype(int)
    return pd.DataFrame(
        {
            "user": user,
            "item": [f"sku-{each}" for each in number],
            "aisle": [f"aisle {each}" for each in number % AISLES],
            "price": 1.0 + number,
            "ts": start + np.arange(rows),
        }
    )


def data_of(log, ids=("user", "item"), **options):
    return mt.data.frame(log, **{"ids": list(ids), "timestamp": "ts"} | options)


def two_tower(data, **options):
    torch.manual_seed(0)
    return mt.models.TwoTower(data.features, **{"dim": 8} | options)


def trainer_of(model, **options):
    return mt.Trainer(model, **{"progress": False, "batch_size": 256} | options)


def aisles_of(items):
    return items.str.removeprefix("sku-").astype(int) % AISLES


def assert_same_top(found, expected):
    pd.testing.assert_frame_equal(found, expected, atol=1e-5, rtol=0)
