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
    """Open a run's model, ready to predict. It holds no optimizer state.

    Args:
        run_dir: The folder or URL of the run.
        version: The version to open, of those that `inspect` and `mt.versions` list. The default is the last
            complete snapshot or, if the guard holds the run, the last good version.
        model: For a model of your own: its class, or an instance to load the weights into.
        trust: Whether to import and call the code that the run names, which a model class, a feature kind or
            a task of your own needs. Set it only for runs that you trust.
        follow: Whether to keep up with training. A thread then applies new deltas and snapshots. The run
            need not have started.
        poll_every: With `follow`, how often to look for a new version.
        index: How a retrieval model's catalogue is searched: `exact` or `approximate`.
        ranker: The folder or URL of a ranking model's run, which reorders the retrieved candidates.
        ranker_label: The ranker's label to sort by, if it has several.
        candidates: How many items are retrieved for the ranker, for each query.

    Returns:
        A `Predictor`, or with `follow` a `LivePredictor`.

    Raises:
        InputError: If the run has no saved model or no such version, if its files are damaged, or if it
            names code of your own and neither `model` nor `trust` is given.
        TransientError: If the run's storage stays unreachable.
    """
    second = None if ranker is None else Replica(os.fspath(ranker), None, trust)
    recommending = Recommending(index, Ranker(second.locked, ranker_label, candidates) if second else None)
    replica = Replica(os.fspath(run_dir), model, trust, recommending)
    replicas = [*filter(None, [second]), replica]
    if follow:
        seconds = to_seconds(poll_every, "poll_every")
        return LivePredictor(replica, following(replicas, seconds, version), seconds)
    for each in replicas:
        stored = Versions(each.source).chosen(version if each is replica else None)
        each.replace(Version.at(stored), stored.rows(Shard()))
    predictor = replica.loaded.predictor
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
