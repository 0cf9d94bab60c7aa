"""Opening a run, saved or still training."""

import os
from typing import Literal, overload

from monolith_torch.checkpoint.saved_model import ModelOrFactory, ModelSpec, load_dense
from monolith_torch.checkpoint.snapshots import require_snapshot
from monolith_torch.durations import Duration, to_seconds
from monolith_torch.io import Location
from monolith_torch.nn.model_tables import store_of
from monolith_torch.serving.live_predictor import LivePredictor
from monolith_torch.serving.predictor import Predictor
from monolith_torch.serving.replica.follower import Follower
from monolith_torch.serving.replica.replica import Replica
from monolith_torch.serving.replica.rows import read_changes
from monolith_torch.table.change import Shard


@overload
def load(run_dir: Location, *, model: ModelOrFactory | None = ..., trust: bool = ...) -> Predictor: ...
@overload
def load(
    run_dir: Location,
    *,
    model: ModelOrFactory | None = ...,
    trust: bool = ...,
    follow: Literal[True],
    poll_every: Duration = ...,
) -> LivePredictor: ...
def load(
    run_dir: Location,
    *,
    model: ModelOrFactory | None = None,
    trust: bool = False,
    follow: bool = False,
    poll_every: Duration = 0.2,
) -> Predictor | LivePredictor:
    """The model of a run's last whole snapshot, ready to predict.

    With `follow`, it is the run's current model, and keeps up with training: a thread looks for deltas and
    snapshots at intervals of `poll_every`. The run need not have begun.

    A model of your own needs `model`, its class or an instance to fill, or `trust=True`, which imports and
    calls whatever the run names.
    """
    if follow:
        replica = Replica(os.fspath(run_dir), model, trust)
        follower = Follower(run_dir, replica, Shard())
        return LivePredictor(replica, follower.refresh, to_seconds(poll_every, "poll_every"))
    snapshot = require_snapshot(run_dir)
    recipe = ModelSpec.from_bytes(snapshot.read("recipe"), trust=trust)
    built = recipe.build(model, trust=trust)
    store = store_of(built)
    snapshot.check_tables(list(store.configs))
    load_dense(built, snapshot.read("dense"))
    store.load(read_changes(snapshot, Shard()))
    return Predictor(built.eval(), recipe.features, snapshot.summary["data"])
