"""The one number that a step makes smaller."""

import torch

from monolith_torch.features.batch import Batch
from monolith_torch.tasks.kinds import Binary
from monolith_torch.tasks.task_list import Tasks


class Objective:
    """Each task's loss on the rows that have its label, weighted, and summed over rows and tasks."""

    def __init__(self, tasks: Tasks) -> None:
        self.tasks = tasks
        self._shifts = len(tasks) == 1 and type(tasks[0]) is Binary and not tasks[0].label.optional

    def __call__(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        assert batch.labels is not None and batch.negative_rates is not None
        if self._shifts:
            # Keeping a share of the negatives divides the odds by that share.
            outputs, weights = outputs - batch.negative_rates.log()[:, None], batch.weights
        else:
            weights = self.tasks.example_weights(batch)
        total = outputs.new_zeros(())
        for task, own, targets in zip(
            self.tasks, self.tasks.split(outputs).values(), batch.labels.T, strict=True
        ):
            has = ~targets.isnan()
            losses = task.loss(own[has], targets[has])
            total = total + task.label.weight * (losses if weights is None else losses * weights[has]).sum()
        return total
