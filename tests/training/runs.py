"""Small runs on the synthetic stream, and ways to stop and compare them."""

import threading

import torch

import monolith_torch as mt
from monolith_torch.nn.model_tables import without_rows
from monolith_torch.nn.rows import Rows
from monolith_torch.table.store import TableIds

WORLD = mt.data.World(users=300, items=100, new_items_a_day=10)


def stream(rows=4000):
    return mt.data.synthetic(rows, world=WORLD)


def deepfm(data, **table):
    torch.manual_seed(0)
    return mt.models.DeepFM(data.features, dim=4, hidden=[8], table=table)


def trainer_of(model, **options):
    return mt.Trainer(model, **{"batch_size": 100, "progress": False, **options})


def stopping_after(model, steps):
    """An event that the model sets in its training step number `steps`. One more step follows."""
    stop, seen = threading.Event(), []

    def count(module, _):
        seen.extend([1] * module.training)
        if len(seen) == steps:
            stop.set()

    model.register_forward_pre_hook(count)
    return stop


def weights_of(model):
    """Dense weights, and each table's ids and vectors in the order of the ids."""
    with without_rows(model):
        weights = dict(model.state_dict())
    for module in model.modules():
        if isinstance(module, Rows):
            for key in module.keys.values():
                ids = module.store.ids(key).copy()
                ids.sort()
                request = TableIds((key,), torch.tensor([0, len(ids)]).numpy(), ids)
                rows = module.store.pull([request], False)[0].rows
                weights |= {f"{key} ids": torch.tensor(ids), f"{key} rows": torch.tensor(rows)}
    return weights


def assert_same_weights(model, other):
    torch.testing.assert_close(weights_of(model), weights_of(other), rtol=0, atol=0)
