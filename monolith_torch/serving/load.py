"""Opening a run, saved or still training."""

import os
from typing import Literal, overload

from monolith_torch.checkpoint.saved_model import ModelOrFactory
from monolith_torch.checkpoint.snapshots import require_snapshot
from monolith_torch.durations import Duration, to_seconds
from monolith_torch.io import Location
from monolith_torch.serving.live_predictor import LivePredictor
from monolith_torch.serving.predictor import Predictor
from monolith_torch.serving.replica.follower import Follower
from monolith_torch.serving.replica.replica import Replica
from monolith_torch.serving.replica.rows import ReplicaStore
from monolith_torch.serving.replica.version import Version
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
    """The model of a run's last whole snapshot, ready to predict. It holds no optimizer state.

    With `follow`, it is the run's current model, and keeps up with training: a thread looks for deltas and
    snapshots at intervals of `poll_every`. The run need not have begun.

    A model of your own needs `model`, its class or an instance to fill, or `trust=True`, which imports and
    calls whatever the run names.
    """
    replica = Replica(os.fspath(run_dir), model, trust)
    if follow:
        follower = Follower(run_dir, replica, Shard())
        return LivePredictor(replica, follower.refresh, to_seconds(poll_every, "poll_every"))
    snapshot = require_snapshot(run_dir)
    replica.replace(Version.of(snapshot), ReplicaStore.of(snapshot, Shard()))
    predictor = replica.held[1]
    predictor.counts_ids = True
    return predictor
