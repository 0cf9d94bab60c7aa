"""Opening a run, saved or still training."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Literal, overload

from monolith_torch.checkpoint.saved_model import ModelOrFactory
from monolith_torch.checkpoint.versions.stored import Versions
from monolith_torch.durations import Duration, to_seconds
from monolith_torch.io import Location
from monolith_torch.serving.live_predictor import LivePredictor
from monolith_torch.serving.predictor import Predictor, Recommending
from monolith_torch.serving.ranker import Ranker
from monolith_torch.serving.replica.follower import Follower
from monolith_torch.serving.replica.replica import Replica
from monolith_torch.serving.replica.version import Version
from monolith_torch.table.change import Shard

_UPKEEP_SHARE, _LONGEST_UPKEEP = 0.3, 1.0  # of the time between polls, and in seconds


@overload
def load(run_dir: Location, *, follow: Literal[False] = ..., **options: Any) -> Predictor: ...
@overload
def load(run_dir: Location, *, follow: Literal[True], **options: Any) -> LivePredictor: ...
def load(  # type: ignore[misc]
    run_dir: Location,
    *,
    version: int | None = None,
    model: ModelOrFactory | None = None,
    trust: bool = False,
    follow: bool = False,
    poll_every: Duration = 0.2,
    index: str = "exact",
    ranker: Location | None = None,
    ranker_label: str | None = None,
    candidates: int = 100,
) -> Predictor | LivePredictor:
    """The model of a run's last whole snapshot, ready to predict. It holds no optimizer state.

    Of a run that is held, it is the last good version. `version` names any other that `mt.versions` lists.

    With `follow`, it is the run's current model, and keeps up with training: a thread looks for deltas and
    snapshots at intervals of `poll_every`. The run need not have begun.

    A model of your own needs `model`, its class or an instance to fill, or `trust=True`, which imports and
    calls whatever the run names.

    A retrieval model's catalogue is searched by an `index` that is "exact" or "approximate". The run `ranker`
    orders each query's first `candidates` by its prediction of `ranker_label`, or of its only label.
    """
    second = None if ranker is None else Replica(os.fspath(ranker), None, trust)
    recommending = Recommending(index, Ranker(second.holding, ranker_label, candidates) if second else None)
    replica = Replica(os.fspath(run_dir), model, trust, recommending)
    replicas = [*filter(None, [second]), replica]
    if follow:
        seconds = to_seconds(poll_every, "poll_every")
        return LivePredictor(replica, following(replicas, seconds, version), seconds)
    for each in replicas:
        stored = Versions(each.source).chosen(version if each is replica else None)
        each.replace(Version.at(stored), stored.rows(Shard()))
    predictor = replica.held[1]
    if recommending.ranker:  # a pair that does not fit is refused now
        recommending.ranker.query_features(predictor.recommender.model)
    predictor.counts_ids = True
    return predictor


def following(
    replicas: Sequence[Replica], poll_seconds: float, version: int | None = None
) -> Callable[[], None]:
    """What to call at each poll. One run's fault does not hold the other back. `version` pins the last."""
    followers = [
        Follower(each.source, each, Shard(), version if each is replicas[-1] else None) for each in replicas
    ]

    def refresh() -> None:
        with ExitStack() as calls:
            calls.callback(replicas[-1].upkeep, min(_UPKEEP_SHARE * poll_seconds, _LONGEST_UPKEEP))
            for follower in reversed(followers):
                calls.callback(follower.refresh)

    return refresh
