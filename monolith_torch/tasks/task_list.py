"""The tasks of one model, which share its output."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch

from monolith_torch.features import Features
from monolith_torch.features.batch import Batch
from monolith_torch.nn.sampling import sampling_weights
from monolith_torch.tasks.task import Task, task_of


class Tasks(Sequence[Task]):
    """A task for each label. A model's output is [B, width]: each task's `columns`, side by side.

    >>> size = {"name": "size", "kind": "multiclass", "classes": ["S", "L"]}
    >>> tasks = Tasks(Features(["user"], labels=["click", size]))
    >>> tasks.width, tasks.predict(torch.zeros(1, 3))
    (3, {'click': tensor([0.5000]), 'size': tensor([[0.5000, 0.5000]])})
    """

    def __init__(self, features: Features) -> None:
        self.features, self.names = features, features.labels
        self._tasks = tuple(map(task_of, features.label_specs))
        edges = [0, *accumulate(task.width for task in self._tasks)]
        self.width, self.columns = edges[-1], [slice(*pair) for pair in pairwise(edges)]

    def __len__(self) -> int:
        return len(self._tasks)

    def __getitem__(self, key: Any) -> Any:
        """By place or by name."""
        return (
            dict(zip(self.names, self._tasks, strict=True))[key] if isinstance(key, str) else self._tasks[key]
        )

    def __repr__(self) -> str:
        return f"Tasks({', '.join(map(repr, self))})"

    def split(self, outputs: torch.Tensor) -> dict[str, torch.Tensor]:
        """[B, task.width] for each label."""
        return {name: outputs[:, columns] for name, columns in zip(self.names, self.columns, strict=True)}

    def predict(self, outputs: torch.Tensor) -> dict[str, torch.Tensor]:
        return {
            task.name: task.predict(own) for task, own in zip(self, self.split(outputs).values(), strict=True)
        }

    def example_weights(self, batch: Batch) -> torch.Tensor:
        """[B]: the user's weight, times the number of examples that each stands for after sampling."""
        weights = sampling_weights(batch, self.features.label_specs)
        return weights if batch.weights is None else weights * batch.weights
