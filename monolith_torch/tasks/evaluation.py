"""The metrics of every label, over the batches that a model has scored."""

import copy
import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from monolith_torch.data.sampling import draws
from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.features.batch import Batch
from monolith_torch.features.columns.revisions import Revisions
from monolith_torch.features.pipeline import NO_GROUP
from monolith_torch.metrics.figures import Figures, nested_if_several
from monolith_torch.metrics.metric import Metric, MetricChoice, Scored, to_metric
from monolith_torch.metrics.top_k import SoftmaxLoss, TopK
from monolith_torch.nn.sampling import are_counted
from monolith_torch.tasks.queries import query_keys
from monolith_torch.tasks.requests import OpenRequests, RequestScores
from monolith_torch.tasks.task import Task
from monolith_torch.tasks.task_list import Tasks

MetricsByLabel = dict[str, dict[str, Metric]]

# Batches are buffered up to this many outputs or batches, so that most steps compute no metric.
_FOLD_OUTPUTS, _FOLD_BATCHES = 1 << 20, 4096
_RUNNING_METRICS, _RUNNING_ROWS = 2, 32_768
_MOST_REQUESTS, _REQUEST_OUTPUTS = 1 << 21, 1 << 23
_SCORING_ROWS, _SCORING_OUTPUTS = 8192, 1 << 24


class Evaluation:
    """Accumulates each task's default metrics (the first `defaults`, if given) and those in `metrics`."""

    def __init__(
        self, tasks: Tasks, metrics: Iterable[MetricChoice] = (), *, defaults: int | None = None
    ) -> None:
        self.examples = 0
        self.metrics = _chosen(tasks, to_metrics(metrics), defaults)
        self.tasks = tasks
        self._pending = deque[tuple[torch.Tensor, ...]]()
        self._pending_rows, self._rows_kept = 0, math.inf
        self._revised: list[tuple[int, np.ndarray]] = []  # see `_note_revisions`
        self.open_requests = OpenRequests(min(_MOST_REQUESTS, _REQUEST_OUTPUTS // tasks.width))

    @classmethod
    def of_steps(
        cls, tasks: Tasks, metrics: Iterable[MetricChoice] = (), defaults: int | None = None
    ) -> Self:
        """For the outputs of training steps. For retrieval, these give only a loss."""
        evaluation = cls(tasks, metrics, defaults=defaults)
        if tasks.features.sides:
            evaluation.metrics = {tasks.names[0]: {SoftmaxLoss.name: SoftmaxLoss()}}
        return evaluation

    @classmethod
    def running(cls, tasks: Tasks) -> Self:
        """For a progress bar: the first few metrics of each label, over the most recent examples."""
        running = cls.of_steps(tasks, defaults=_RUNNING_METRICS)
        running._rows_kept, running.open_requests = _RUNNING_ROWS, OpenRequests(_RUNNING_ROWS, forgets=True)
        return running

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        """Returns the workers' evaluations combined, without changing their results."""
        whole = copy.deepcopy(parts[0])
        for part in parts[1:]:
            part._fold()
            whole._merge(part)
        return whole

    @property
    def directions(self) -> dict[str, dict[str, bool | None]]:
        """For each label's metrics, whether higher is better."""
        return {
            label: {name: metric.higher_is_better for name, metric in by_name.items()}
            for label, by_name in self.metrics.items()
        }

    def add(self, outputs: torch.Tensor, batch: Batch) -> None:
        """Adds the `[batch, tasks.width]` outputs for a labelled batch. For retrieval, NaN skips a row."""
        if self.tasks.features.sides:
            labels, groups = (
                outputs[:, :1].where(outputs[:, :1].isnan(), 1),
                _pairs(self.tasks.features, batch),
            )
        else:
            assert batch.labels is not None
            labels, groups = batch.labels, [] if batch.groups is None else [batch.groups]
        columns = (outputs.detach(), labels, self.tasks.example_weights(batch), *groups)
        self._pending.append(tuple(column.cpu() for column in columns))
        if batch.revisions is not None and not self.tasks.features.sides:
            self._note_revisions(batch, batch.revisions)
        self.examples += len(outputs)
        self._pending_rows += len(outputs)
        while self._pending_rows - len(self._pending[0][0]) >= self._rows_kept:
            self._pending_rows -= len(self._pending.popleft()[0])
        if self._pending_rows * self.tasks.width >= _FOLD_OUTPUTS or len(self._pending) >= _FOLD_BATCHES:
            self._fold()

    def compute(self) -> Figures:
        """Returns each label's metrics. One that is undefined, such as the AUC of a single class, is None."""
        return computed(self.closed().metrics)

    def closed(self) -> Self:
        """Returns an evaluation whose `metrics` include the examples whose labels may still be revised."""
        self._fold()
        if not self.open_requests:
            return self
        whole = copy.deepcopy(self, {id(self.open_requests): OpenRequests(0)})
        for label, scored, segments in self.open_requests.as_they_stand():
            whole._update_counted(label, scored, segments)
        return whole

    def result(self) -> dict[str, Any]:
        """Returns the metrics as users see them: nested by label only if there are several."""
        return nested_if_several(self.compute())

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the tasks, which may hold a loss that cannot be pickled for another worker."""
        self._fold()
        return {name: value for name, value in vars(self).items() if name != "tasks"}

    def _merge(self, other: Self) -> None:
        self.examples += other.examples
        merge_into(self.metrics, other.metrics)
        self.open_requests.merge(other.open_requests)

    def _note_revisions(self, batch: Batch, own: Revisions) -> None:
        """Records the batch's position, and each example's request, revision, time and if it replaces one."""
        replaces, labels = np.zeros(len(batch), bool), self.tasks.features.label_specs
        if (earlier := batch.replaced()) is not None:
            replaces = are_counted(earlier, labels).numpy(force=True)
        times = np.zeros(len(batch)) if batch.timestamps is None else batch.timestamps
        # A request id may be reused after its window, so the time is mixed in.
        requests = np.where(
            own.requests < 0, -1, own.requests.astype(np.int64) ^ draws(times.view(np.int64), 0)
        )
        columns = np.stack([requests, own.numbers, times, replaces], dtype=np.int64, casting="unsafe")
        self._revised.append((self.examples, columns))
        self._rows_kept = math.inf
        self.open_requests.window = max(self.open_requests.window, own.windows.max())

    def _segments_of(self, rows: np.ndarray) -> np.ndarray:
        """`rows` are places among all examples that were added."""
        return np.zeros(len(rows), np.int8)

    def _update_counted(self, label: str, scored: Scored, segments: np.ndarray) -> None:
        if len(rows := np.flatnonzero(~np.isnan(scored.targets) & (scored.weights > 0))):
            self._update(label, scored[rows], segments[rows])

    def _update(self, label: str, scored: Scored, segments: np.ndarray) -> None:
        update_all(self.metrics[label].values(), scored)

    @torch.no_grad()
    def _fold(self) -> None:
        if not self._pending:
            return
        outputs, labels, weights, *groups = map(torch.cat, zip(*self._pending, strict=True))
        self._pending, self._pending_rows = deque(), 0
        first = self.examples - len(outputs)
        segments, revised = self._segments_of(np.arange(first, self.examples)), None
        if self._revised:
            revised = np.full((4, len(outputs)), -1)
            for start, part in self._revised:
                revised[:, start - first :][:, : part.shape[1]] = part
            self._revised = []
        by_label = self.tasks.split(outputs := outputs.double())
        for task, targets in zip(self.tasks, labels.T, strict=True):
            own = by_label[task.name] if len(self.tasks) > 1 else outputs
            columns = (
                own.squeeze(1),
                task.predict(own).double(),
                targets.double(),
                weights.double(),
                *groups,
            )
            scored = Scored(*(column.numpy() for column in columns))
            if revised is None:
                self._update_counted(task.name, scored, segments)
                continue
            requests, numbers, times, replaces = revised
            early = RequestScores(scored, segments, requests, numbers, numbers, times, replaces > 0)
            self.open_requests.add(task.name, early[requests >= 0])
            self._update_counted(task.name, scored[requests < 0], segments[requests < 0])


def scoring_batch_size(tasks: Tasks) -> int:
    if tasks.features.sides:  # a query is searched once in each batch that has it
        return 4 * _SCORING_ROWS
    return max(1, min(_SCORING_ROWS, _SCORING_OUTPUTS // tasks.width))


def weighted_as(data: Features, model: Features) -> Features:
    """The model's features, with the `weight` and `group` that the scored data names for itself."""
    return dataclasses.replace(model, weight=data.weight or model.weight, group=data.group or model.group)


def to_metrics(choices: Iterable[MetricChoice] | MetricChoice | None) -> list[Metric]:
    is_one = isinstance(choices, str | Mapping) or not isinstance(choices, Iterable | None)
    return [to_metric(choice) for choice in ([choices] if is_one else choices or ())]  # type: ignore[arg-type,union-attr]


def update_all(metrics: Iterable[Metric], scored: Scored) -> None:
    for metric in metrics:
        if not metric.needs_groups:
            metric.update(scored)
        elif len(grouped := scored[np.flatnonzero(scored.groups != NO_GROUP)]):
            metric.update(grouped)


def merge_into(metrics: MetricsByLabel, others: MetricsByLabel) -> None:
    for label, by_name in metrics.items():
        for name, metric in by_name.items():
            metric.merge(others[label][name])


def computed(metrics: MetricsByLabel) -> Figures:
    def figure(metric: Metric) -> float | None:
        value = metric.compute()
        return float(value) if value is not None and math.isfinite(value) else None

    return {label: {name: figure(metrics[label][name]) for name in metrics[label]} for label in metrics}


def suits(metric: Metric, task: Task) -> bool:
    """Whether a metric applies to a task. A custom task also has the kinds of its base classes."""
    kinds = [metric.kinds] if isinstance(metric.kinds, str) else metric.kinds
    return kinds is None or any(getattr(each, "kind", None) in kinds for each in type(task).__mro__)


def _pairs(features: Features, batch: Batch) -> list[torch.Tensor]:
    """Each row's query and item."""
    assert features.sides is not None
    items = batch.ragged(features.sides.item).firsts(NO_GROUP)
    return [torch.from_numpy(query_keys(features, batch)), torch.from_numpy(items)]


def _chosen(tasks: Tasks, extras: Sequence[Metric], defaults: int | None) -> MetricsByLabel:
    has_groups = tasks.features.group is not None
    for place, metric in enumerate(extras):
        if metric.name in [each.name for each in extras[:place]]:
            raise InputError(f"two metrics are named {metric.name!r}")
        if metric.needs_groups and not has_groups:
            raise InputError(f"the metric {metric.name!r} needs a `group` in the features, such as the user")
        if not any(suits(metric, task) for task in tasks):
            labels = ", ".join(f"{task.name} is {task.kind}" for task in tasks)
            raise InputError(f"the metric {metric.name!r} is for the kinds {metric.kinds}, but {labels}")
    chosen = {}
    for task in tasks:
        own = [each for each in to_metrics(task.default_metrics) if has_groups or not each.needs_groups]
        suited = [copy.deepcopy(each) for each in extras if suits(each, task)]
        own = [*own[:defaults], *suited]
        own += [type(each)(each.k, popular=True) for each in own if isinstance(each, TopK)]
        chosen[task.name] = {metric.name: metric for metric in own}
    return chosen
