"""Batch passes, online passes and simulated online training, on one model."""

import logging
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import nn

from monolith_torch.checkpoint.run_folder import RunFolder
from monolith_torch.checkpoint.saved_model import original
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.late_labels import JoinTiming
from monolith_torch.data.source import Position, Source
from monolith_torch.durations import Duration
from monolith_torch.errors import InputError, check_count
from monolith_torch.features import Features
from monolith_torch.io import Location
from monolith_torch.metrics.calibration import CalibrationCurve, Reliability
from monolith_torch.metrics.figures import flattened, nested_if_several
from monolith_torch.metrics.metric import MetricChoice
from monolith_torch.models.retrieval.base import RetrievalModel
from monolith_torch.retrieval.recommender import Recommender
from monolith_torch.tasks import Tasks
from monolith_torch.tasks.evaluation import Evaluation, to_metrics
from monolith_torch.tasks.importance import importance_rows
from monolith_torch.tasks.objective import Losses
from monolith_torch.tasks.segments import evaluation_of
from monolith_torch.training.callbacks.callback import Callback, Callbacks
from monolith_torch.training.callbacks.checkpoint_manager import CheckpointManager
from monolith_torch.training.callbacks.checkpointing import Publishing, Snapshots
from monolith_torch.training.callbacks.event_log import EventLog
from monolith_torch.training.callbacks.expiry import Expiry
from monolith_torch.training.callbacks.interval import Every
from monolith_torch.training.callbacks.learning_curve import LearningCurve
from monolith_torch.training.callbacks.online_metrics import OnlineMetrics
from monolith_torch.training.callbacks.progress_logger import ProgressLogger
from monolith_torch.training.callbacks.prometheus import Prometheus
from monolith_torch.training.callbacks.validation import Validation
from monolith_torch.training.guard.guard import Guard
from monolith_torch.training.loop import Loop, Stopped
from monolith_torch.training.optimizers import Optimizers
from monolith_torch.training.pace.threads import Threads
from monolith_torch.training.replay import Replay
from monolith_torch.training.retrieval_step import RetrievalStep
from monolith_torch.training.run_state import RunState
from monolith_torch.training.stages import Stages
from monolith_torch.training.step import TrainStep, evaluating
from monolith_torch.training.warm_start.start import begin_from
from monolith_torch.training.workers import WorkerGroup

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)


class Trainer:
    """Trains any module that turns a `Batch` into logits, on data sets and on streams.

    Args:
        model: The module, such as one of `mt.models`.
        optimizer: Your own optimizer, a list of them, or settings such as `{"rows": {"lr": 0.02}}`. The
            default is Adagrad for the embeddings and Adam for the rest, at rates that suit the model.
        loss: A `loss(outputs, targets)` that gives a value for each example, such as `torch.nn.HuberLoss()`,
            or a mapping from labels to such losses. By default each label has its task's loss.
        batch_size: The number of examples in each worker's step. By default it grows with the data, from 128
            to 8,192.
        clip_norm: The largest norm of all gradients together. By default nothing is clipped.
        metrics: Metrics to report besides the default ones, by name or as a `Metric`.
        exclude_seen: Whether a retrieval model's metrics leave out the items that each user was trained on.
        callbacks: Hooks into the training loop. Their state is saved with the run.
        features: The features to read. Only a model that has none and starts on a stream needs this.
        run_dir: The folder or URL for the run's snapshots, deltas, metrics and TensorBoard events.
        resume: Whether to continue from the run's last snapshot, and skip the rows that it has trained on.
            The value `model` keeps the weights and forgets those rows.
        overwrite: Whether to replace the run in `run_dir`. The old one stays until the new has made a pass.
        warm_start: Another run to take the initial weights from. Its features and labels may differ.
        snapshot_every: How often to save a snapshot: a time such as `5m`, or a number of steps.
        snapshots_kept: How many of the latest snapshots to keep. With 2 or more, some older ones are kept
            too, to roll back to.
        sync_every: How often to publish changed embeddings for serving: a time, or a number of steps.
        dense_sync_every: How often those updates also carry the dense weights.
        sync_precision: The precision of served embeddings: `float32`, `float16`, `bfloat16` or `int8`.
        guard: Whether to keep the servers at the last good version when the training data breaks.
        metrics_host: The address on which to answer Prometheus.
        metrics_port: The port on which to answer Prometheus while training. By default there is none.
        device: Where the dense network runs, such as `cpu` or `cuda`. Embeddings stay in host memory.
        threads: The number of torch's threads. By default it is as many as a step has work for.
        mixed_precision: Whether large MLPs train in bfloat16, on a processor that supports it.
        overlap: Whether to look up the next batch's embeddings during this step, which makes them one step
            stale. By default only on a GPU.
        seed: The random seed of the order of shuffled epochs.
        progress: Whether to show a progress bar, or a log line every 10 seconds where there is no terminal.
        group: The process group of all workers, when the embeddings are on parameter servers.
        stop: An event. Once it is set, training ends after the current step, with a snapshot.

    Raises:
        InputError: If a setting is invalid, or if `run_dir` holds a run and neither `resume` nor `overwrite`
            is set.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        optimizer: Optimizers = None,
        loss: Losses = None,
        batch_size: int | None = None,
        clip_norm: float | None = None,
        metrics: Sequence[MetricChoice] = (),
        exclude_seen: bool = True,
        callbacks: Sequence[Callback] = (),
        features: Features | None = None,
        run_dir: Location | None = None,
        resume: bool | Literal["model"] = False,
        overwrite: bool = False,
        warm_start: Location | None = None,
        snapshot_every: Every = "5m",
        snapshots_kept: int = 2,
        sync_every: Every = None,
        dense_sync_every: Every = "1m",
        sync_precision: str = "float32",
        guard: bool = True,
        metrics_host: str = "127.0.0.1",
        metrics_port: int | None = None,
        device: str | torch.device | None = None,
        threads: int | None = None,
        mixed_precision: bool = True,
        overlap: bool | None = None,
        seed: int = 0,
        progress: bool = True,
        group: torch.distributed.ProcessGroup | None = None,
        stop: threading.Event | None = None,
    ) -> None:
        for name, count in (("batch_size", batch_size), ("threads", threads)):
            check_count(name, 1 if count is None else count)
        if run_dir is None and (resume or sync_every is not None):
            raise InputError(f"{'resume' if resume else 'sync_every'} needs a run_dir")
        folder = None if run_dir is None else RunFolder(run_dir)
        if folder and warm_start is not None and RunFolder(warm_start).url == folder.url:
            raise InputError("warm_start begins a new run, which needs another run_dir than the old one's")
        workers = self._workers = WorkerGroup(group)
        train_step = (RetrievalStep if isinstance(original(model), RetrievalModel) else TrainStep)(
            model,
            optimizer,
            workers,
            loss=loss,
            batch_size=batch_size,
            clip_norm=clip_norm,
            device=device,
            mixed_precision=mixed_precision,
        )
        own = getattr(model, "features", None)
        if isinstance(own, Features) and (features is None or features.agrees_with(own)):
            features = own
        state = self._state = RunState(train_step, workers, features)
        state.metrics, state.excludes_seen = to_metrics(metrics), exclude_seen
        self.model, self.optimizer, self.stop = model, train_step.optimizer, stop or threading.Event()
        overlap = train_step.device.type == "cuda" if overlap is None else overlap
        self._loop = Loop(state=state, threads=Threads(threads, model), overlap=overlap, stop=self.stop)
        self._seed = seed
        self._saved_to: dict[str, RunFolder] = {}
        progress_logger, online = ProgressLogger(state, progress), OnlineMetrics(state)
        self._validation = Validation(state, self._loop.score, folder)
        chores: list[Callback] = [progress_logger, Expiry(state), self._validation, online]
        self._checkpoints = self._guard = None
        if folder is not None:
            checkpoints = self._checkpoints = CheckpointManager(
                state,
                folder,
                snapshot_every=snapshot_every,
                snapshots_kept=snapshots_kept,
                sync_every=sync_every,
                dense_sync_every=dense_sync_every,
                sync_precision=sync_precision,
            )
            self._guard = Guard(state, checkpoints, watches=guard)
            chores += [
                self._guard,
                EventLog(folder),
                Publishing(state, checkpoints),
                Snapshots(state, checkpoints, online),
            ]
        chores.append(Prometheus(state, self._guard, metrics_host, metrics_port))
        self._stages = Stages(self._loop, self._checkpoints, self._validation, progress_logger, seed)
        state.callbacks = Callbacks(self, chores, callbacks)
        state.callbacks.call("setup")
        is_resumed = self._guard and checkpoints.open(
            resume=resume, overwrite=overwrite, loaded=self._guard.on_resume
        )
        if warm_start is not None and not is_resumed:
            begin_from(warm_start, state)

    @property
    def step(self) -> int:
        """How many steps the run has taken."""
        return self._state.progress.step

    @property
    def stopped(self) -> bool:
        """Whether the last call was cut short by `stop`."""
        return self._stages.stopped

    @property
    def is_leader(self) -> bool:
        """Whether this is the one worker that writes and reports."""
        return self._workers.is_leader

    @property
    def features(self) -> Features:
        """What is read from each row, with any quantile buckets fitted."""
        return self._state.features

    @property
    def metrics(self) -> dict[str, Any]:
        """What `metrics.json` holds: the examples trained on, the latest metrics and the tables' sizes."""
        progress, store = self._state.progress, self._state.store
        tables, hold = store.stats(list(store.configs)), self._guard and self._guard.keeper.hold
        return {
            "examples": progress.examples,
            "examples_per_second": progress.examples / progress.seconds if progress.seconds else 0.0,
            **self._validation.results,
            **self._state.results,
            **({"held": {"version": hold.version, "reason": hold.reason}} if hold and hold.is_on else {}),
            "tables": {
                name: {"rows": stats["rows"], "bytes": stats["bytes"]} for name, stats in tables.items()
            },
        }

    @property
    def learning_curve(self) -> LearningCurve | None:
        """The metrics of each epoch of the last `fit`, if that had `validation`."""
        return self._validation.curve

    def fit(
        self,
        data: Dataset,
        epochs: int = 1,
        *,
        shuffle: bool | None = None,
        validation: Dataset | None = None,
        patience: int | None = None,
        monitor: str | None = None,
    ) -> Self:
        """Train on a data set. With a `run_dir`, this ends with a snapshot.

        Args:
            data: The training rows.
            epochs: The number of passes over them.
            shuffle: Whether each epoch has a new random order. By default only data that is already in a
                random order is shuffled again.
            validation: Rows to score after each epoch.
            patience: Stop after this many epochs with no better validation score, and keep the best epoch.
            monitor: The validation metric to stop by, as `auc` or `LABEL/METRIC`. The default is the log
                loss, or else the label's first metric.

        Returns:
            The trainer.

        Raises:
            InputError: If a row has a bad value, if a label has only one value in a new run's data, or if
                training diverges.
        """
        self._stages.batch(data, epochs, shuffle, validation, patience, monitor)
        return self

    def fit_online(
        self,
        stream: Source | str,
        *,
        start: Position | None = None,
        drain: bool = False,
        duration: Duration | None = None,
    ) -> Self:
        """Train on a stream: score each batch, and then learn from it.

        Without `drain` or `duration`, this runs until Ctrl-C or `stop`.

        Args:
            stream: A topic of labelled examples, as `kafka://host:port/topic`, or a `KafkaSource`.
            start: The offsets to start from. The default is where the run's last pass ended.
            drain: Whether to stop once nothing is unread.
            duration: How long to train, in seconds or as a time such as `1h`.

        Returns:
            The trainer.

        Raises:
            InputError: If the topic does not exist, or no longer has the records to continue from, or if
                training diverges.
            TransientError: If the broker does not answer.
        """
        if isinstance(stream, str):
            from monolith_torch.data.kafka.source import KafkaSource

            stream = KafkaSource(stream, self.features)
        self._stages.online(stream, start, drain, duration)
        return self

    def replay(
        self,
        stream: Dataset,
        slices: int = 100,
        *,
        label_delay: Duration | None = None,
        window: Duration | None = None,
        emit: str | None = None,
    ) -> Replay:
        """Simulate online training, as the paper does: score each slice of the data, and then train on it.

        The model as it is now also scores every slice, as the frozen baseline.

        Args:
            stream: The rows, in time order.
            slices: Into how many slices they are cut.
            label_delay: The longest simulated delay between a request and its action. Training then gets the
                examples when `join` would emit them.
            window: With `label_delay`, how long the simulated join waits for an action.
            emit: With `label_delay`, `window` or `early`, as for `join`.

        Returns:
            The metrics of each slice, online and frozen.

        Raises:
            InputError: If there are fewer rows than slices, or if training diverges.
        """
        return self._stages.replay(stream, slices, JoinTiming.of(label_delay, window, emit))

    def evaluate(
        self,
        data: Dataset,
        *,
        by: str | None = None,
        seen: Dataset | Sequence[Dataset] | None = None,
        importance: bool | int = False,
    ) -> dict[str, Any]:
        """Score the model, which does not change. The metrics also become `metrics["test"]`.

        A resumed run leaves out the rows that it has trained on, unless this program gave them to `fit`.

        Args:
            data: The rows, with their labels.
            by: A column. The metrics are then given for each of its values.
            seen: For retrieval, the items to leave out for each user. The default is the training data.
            importance: Whether to give each feature's permutation importance, from up to 100,000 rows or
                from this many.

        Returns:
            Each metric by its name, nested by label if there are several labels. An undefined metric is None.
                With `by` there is such a dict for each value, and with `importance` for each feature. Both of
                those results have the plain metrics as `.overall`, and a `.to_frame()`.

        Raises:
            InputError: If a column is missing or has a bad value, or `by` has over 1,000 values.
        """
        data, is_test = self._unseen(data)
        sample_size = importance_rows(importance, by, data.features)
        overall = self._evaluated(data, is_test, by, seen)
        return self._loop.importance(data, sample_size, overall) if sample_size and overall else overall

    def _evaluated(
        self, data: Dataset, is_test: bool, by: str | None, seen: Dataset | Sequence[Dataset] | None
    ) -> dict[str, Any]:
        evaluation = evaluation_of(data, self._state.metrics, by, self._workers.share)
        seen = self._state.seen_in(seen)
        if self._stages.is_training:  # a callback asks, whose figures are not the run's test
            return self._loop.measure(data, evaluation, may_stop=False, seen=seen).result()
        with self._stages.interrupts_deferred(), suppress(Stopped):
            self._stages.stopped = True
            evaluation = self._loop.measure(data, evaluation, seen=seen)
            self._stages.stopped = False
            if is_test:
                self._state.results["test"] = nested_if_several(figures := evaluation.compute())
                self.log(flattened(figures, "test/"))
                if self._guard:
                    measure = partial(self._loop.measure, data, may_stop=False, seen=seen)
                    self._guard.tested(
                        len(data),
                        figures,
                        lambda old: measure(Evaluation(Tasks(data.features)), model=old).compute(),
                    )
                if self._checkpoints:
                    self._checkpoints.write_metrics(lambda: self.metrics)
        return {} if self.stopped else evaluation.result()

    def recommend(
        self,
        queries: Any = None,
        k: int = 10,
        *,
        exclude: Any = None,
        allowed: Any = None,
        similar_to: Any = None,
    ) -> "pd.DataFrame":
        """Recommend from the model as it is now. Each call indexes the catalogue again.

        Args:
            queries: The columns of the query's features, as a data set, a DataFrame or a mapping.
            k: How many items each query gets.
            exclude: The items to leave out: a list for each query, or a data set of users and their items.
            allowed: The only items that may be recommended.
            similar_to: Items, in place of `queries`. Each gets the other items that are most like it.

        Returns:
            What `Predictor.recommend` returns.

        Raises:
            InputError: If the model is a ranking model, or a query lacks a column or has a bad value.
        """
        if not isinstance(model := original(self.model), RetrievalModel):
            raise InputError(f"a {type(model).__name__} has no catalogue to recommend from: train a TwoTower")
        with evaluating([model]):
            found = Recommender(model).recommend(
                queries, k, exclude=exclude, allowed=allowed, similar_to=similar_to
            )
        return found.to_pandas()

    def calibration_curve(self, data: Dataset, bins: int = 10) -> CalibrationCurve:
        """Compare predictions with outcomes, on the rows that `evaluate` would score.

        Args:
            data: The rows, with their labels.
            bins: Into how many bins of equal weight the examples are sorted by their prediction.

        Returns:
            The mean prediction and the mean label of each bin.

        Raises:
            InputError: If the model is a retrieval model.
        """
        data, _ = self._unseen(data)
        if data.features.sides:
            raise InputError("a retrieval model's scores are not probabilities, so they have no calibration")
        evaluation = Evaluation(Tasks(data.features), [Reliability(bins)], defaults=0)
        return CalibrationCurve.of(
            data.title, self._loop.measure(data, evaluation, may_stop=False).closed().metrics
        )

    def log(self, figures: Mapping[str, float]) -> None:
        """Log values at the current step, to TensorBoard and to each callback's `on_metrics`.

        Args:
            figures: The values, by names such as `data/clicks`.
        """
        self._state.callbacks.log(figures)

    def save(self, run_dir: Location | None = None, *, overwrite: bool = False) -> None:
        """Write a snapshot and `metrics.json`.

        Args:
            run_dir: The folder or URL. The default is the trainer's own.
            overwrite: Whether to replace a run that is in that folder.

        Raises:
            InputError: If there is no folder to save to, or if it holds another run and `overwrite` is unset.
            StorageError: If the files cannot be written.
        """
        self._state.label_check.check()
        state, checkpoints = self._state, self._checkpoints
        if run_dir is not None:
            target = RunFolder(run_dir)
        elif checkpoints is not None:
            target = checkpoints.folder
        else:
            raise InputError("the trainer has no run_dir: name a folder to save to")
        with ExitStack() as stack:
            if checkpoints is None or checkpoints.folder.url != target.url:
                folder = target if overwrite else self._saved_to.get(target.url, target)
                checkpoints = stack.enter_context(closing(CheckpointManager(state, folder)))
                if folder is target:
                    checkpoints.open(resume=False, overwrite=overwrite)
                if self._workers.on_leader(lambda: folder.is_replacing and not state.may_replace):
                    raise InputError(
                        "the model has yet to finish a pass, so it does not replace the run in "
                        f"{folder.root}: train it, or name another folder"
                    )
                self._saved_to[folder.url] = folder
            with checkpoints.writing():
                checkpoints.snapshot(wait=True, always=True)
                checkpoints.write_metrics(lambda: self.metrics)
            if checkpoints.folder.is_replacing:
                logger.warning(
                    "The old run in %s is kept until this one has finished a pass.", checkpoints.folder.root
                )

    def sync(self, *, dense: bool = True) -> None:
        """Publish a delta for the servers that follow `run_dir`. From then on, each snapshot does too.

        Args:
            dense: Whether to publish the dense weights along with the changed embeddings.

        Raises:
            InputError: If the trainer has no `run_dir`.
        """
        if self._checkpoints is None:
            raise InputError("sync needs a run_dir")
        with self._checkpoints.writing():
            if self._guard and not self._stages.is_training:
                self._guard.keeper.refresh(from_files=True)
            self._checkpoints.sync(dense=dense, wait=True)

    def __repr__(self) -> str:
        progress, rows = self._state.progress, sum(table["rows"] for table in self.metrics["tables"].values())
        trained = f"{progress.examples:,} examples in {progress.step:,} steps, {rows:,} rows"
        return f"<Trainer of {type(self.model).__name__}: {trained}>"

    def _unseen(self, data: Dataset) -> tuple[Dataset, bool]:
        """The rows to score, and whether the run has yet to train on them."""
        data = self._state.for_scoring(data)
        unseen = self._state.progress.coverage.unseen(data)
        if len(unseen) < len(data):
            left = "the others are scored" if unseen else "these are not test metrics"
            logger.warning(
                "The run has trained on %s of these rows: %s.", f"{len(data) - len(unseen):,}", left
            )
        return unseen or data, bool(unseen)
