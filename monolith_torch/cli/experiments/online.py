"""The paper's simulated online training: learn the history, then score each slice before training on it."""

import os
import signal

import numpy as np

from monolith_torch.checkpoint.saved_model import dense_to_bytes, load_dense
from monolith_torch.cli.experiments.trial import ExperimentTrial, TrialResult
from monolith_torch.data import Dataset
from monolith_torch.errors import InputError
from monolith_torch.metrics import Auc, Scored
from monolith_torch.metrics.figures import mean_of
from monolith_torch.ps.local import local_cluster
from monolith_torch.serving.live_predictor import LivePredictor
from monolith_torch.serving.load import load


def sync(trial: ExperimentTrial, *, rows_every: int | None, dense_every: int | None) -> TrialResult:
    """A replica that follows the delta log does the scoring, and catches up every so many slices."""
    history, slices = _history_and_slices(trial)
    trainer = trial.trainer(run_dir=trial.folder, snapshot_every=None).fit(history)
    trainer.sync()
    curve, dense = [], dense_to_bytes(trainer.model)
    with load(trial.folder, trust=True, follow=True, poll_every="30d") as replica:
        for number, part in enumerate(slices, start=1):
            curve.append(_served_auc(replica, part))
            if rows_every:
                trainer.fit(part)
                if number % rows_every == 0:
                    replica.refresh()
                    # Each `fit` ends by publishing its dense weights, so the stale ones are put back.
                    if dense_every and number % dense_every == 0:
                        dense = dense_to_bytes(replica.model)
                    load_dense(replica.model, dense)
    return TrialResult(_mean_auc(curve), {}, curve, "slice")


def failure(trial: ExperimentTrial, *, servers: int | None = None) -> TrialResult:
    """The one snapshot is of the history. Half way through the stream, one of the `servers` is killed.

    The AUC is that of the slices from then on.
    """
    history, slices = _history_and_slices(trial)
    trainer, half = trial.trainer().fit(history), len(slices) // 2

    def replay(parts: list[Dataset]) -> list[float | None]:
        curve = []
        for part in parts:
            curve.append(trainer.evaluate(part)["auc"])
            trainer.fit(part)
        return curve

    if servers is None:
        curve = replay(slices)
    else:
        with local_cluster(trainer.model, servers, recovery="shard") as cluster:
            trainer.save(trial.folder)
            curve = replay(slices[:half])
            os.kill(cluster.pids[0], signal.SIGKILL)
            curve += replay(slices[half:])
    after = curve[half:]
    return TrialResult(_mean_auc(after), {"next 5 slices": _mean_auc(after[:5])}, curve, "slice")


def _history_and_slices(trial: ExperimentTrial) -> tuple[Dataset, list[Dataset]]:
    schedule = trial.config.schedule
    if schedule.slices is None:
        raise InputError("the sync and failure protocols need schedule=replay")
    history, stream = trial.sampled(trial.data).split_by_time(schedule.history or 5 / 7)
    return history, stream.slices(schedule.slices)


def _mean_auc(curve: list[float | None]) -> float:
    if (mean := mean_of(curve)) is None:
        raise InputError("no slice has both a positive and a negative example: lower schedule.slices")
    return mean


def _served_auc(replica: LivePredictor, data: Dataset) -> float | None:
    (label,) = data.features.labels
    auc = Auc()
    for chunk in data.read(1 << 16):
        probabilities, labels = (
            replica.predict_encoded(chunk.examples)[:, 0],
            chunk.examples[label].to_numpy(),
        )
        auc.update(Scored(probabilities, probabilities, labels, np.ones(len(labels))))
    return auc.compute()
