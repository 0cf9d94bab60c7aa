"""The model to beat: the one that ignores every feature."""

import numpy as np
import torch
from torch import nn

from monolith_torch.data.dataset import Dataset
from monolith_torch.features.batch import Batch
from monolith_torch.features.labels import MOST_CLASSES
from monolith_torch.metrics.histogram import Histogram, HistogramMetric
from monolith_torch.metrics.metric import Scored
from monolith_torch.tasks.evaluation import Evaluation, scoring_batch_size
from monolith_torch.tasks.kinds import Multiclass
from monolith_torch.tasks.task import Task
from monolith_torch.tasks.task_list import Tasks


class BestConstant(nn.Module):
    """Predicts, for each label, the constant with the least loss on `data`, such as a base rate or a mean."""

    outputs: torch.Tensor

    def __init__(self, data: Dataset) -> None:
        super().__init__()
        tasks = Tasks(data.features)
        evaluation = Evaluation(tasks, [_Targets], defaults=0)
        for batch in data.batches(scoring_batch_size(tasks)):
            evaluation.add(torch.zeros(len(batch), tasks.width), batch)
        metrics = evaluation.closed().metrics
        best = [_best(task, metrics[task.name][_Targets.name].histogram) for task in tasks]  # type: ignore[attr-defined]
        self.register_buffer("outputs", torch.cat(best).float())

    def forward(self, batch: Batch) -> torch.Tensor:
        return self.outputs.expand(len(batch), -1)


class _Targets(HistogramMetric):
    name, most_bins = "_targets", MOST_CLASSES

    def binned(self, scored: Scored) -> Histogram:
        return Histogram.of(scored.targets, scored)

    def compute(self) -> None:
        return None


@torch.enable_grad()
def _best(task: Task, seen: Histogram) -> torch.Tensor:
    outputs = torch.zeros(task.width, dtype=torch.float64, requires_grad=True)
    if not len(seen):
        return outputs.detach()
    shares = seen.weights / seen.weights.sum()
    if type(task) is Multiclass:  # a search would take the number of classes squared
        return torch.tensor(np.bincount(seen.values.astype(np.int64), shares, task.width)).log()
    targets, weights = torch.tensor(seen.values, dtype=torch.float64), torch.tensor(shares)
    search = torch.optim.LBFGS(
        [outputs], max_iter=200, tolerance_grad=1e-12, tolerance_change=1e-15, line_search_fn="strong_wolfe"
    )

    def loss() -> torch.Tensor:
        search.zero_grad()
        total = (task.loss(outputs.expand(len(targets), -1), targets) * weights).sum()
        total.backward()
        return total.detach()

    search.step(loss)
    return outputs.detach()
