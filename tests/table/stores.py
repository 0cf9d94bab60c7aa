"""Driving a store directly, as the modules and optimizers do."""

import numpy as np

from monolith_torch.kernels import updates
from monolith_torch.kernels.layout import NO_CLOCK
from monolith_torch.table.change import Change
from monolith_torch.table.config import TableConfig
from monolith_torch.table.local_store import LocalStore
from monolith_torch.table.store import Push, TableIds, Update

EDITS = ["train", "train", "assign", "remove", "expire"]


def make_store(dim=3, **options):
    return LocalStore({"t": TableConfig("t", dim, **options)})


def batch_of(ids):
    return TableIds(("t",), np.array([0, len(ids)]), np.array(ids, np.int64))


def push_for(store, ids, clock=NO_CLOCK):
    """A step on these occurrences, in which every distinct id has a gradient of ones."""
    distinct, counts = np.unique(np.array(ids, np.int64), return_counts=True)
    batch = batch_of(distinct)
    (pulled,) = store.pull([batch], True)
    update = Update(0, np.ones_like(pulled.rows), updates.ADAGRAD, {"lr": 0.5})
    return Push(batch, counts.astype(np.int32), ~pulled.found, None, clock, [update])


def train(store, ids, clock=NO_CLOCK):
    store.push([push_for(store, ids, clock)])


def edit(store, action, ids, step):
    """Do one of the `EDITS`, a second after the step before."""
    ids, clock = np.array(ids, np.int64), 1000 * step
    if action == "train":
        train(store, ids, clock)
    elif action == "assign":
        store.assign("t", ids, np.full((len(ids), 3), step, np.float32), clock)
    elif action == "remove":
        store.remove("t", ids)
    else:
        store.expire(["t"], clock)


def held(store):
    return set(store.ids("t").tolist())


def contents(*stores, parts=("weights", "state", "history")):
    """Everything that these shards know of each id."""
    return {
        id_: [getattr(change, part)[row].tolist() for part in parts]
        for store in stores
        for change in store.export("t")
        if isinstance(change, Change)
        for row, id_ in enumerate(change.ids.tolist())
    }
