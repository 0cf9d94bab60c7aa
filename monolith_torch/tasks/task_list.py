"""The tasks of one model, which share its output."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from monolith_torch.errors import InputError
from monolith_torch.features import Features, Label
from monolith_torch.features.batch import Batch
from monolith_torch.nn.sampling import sampling_weights
from monolith_torch.tasks.kinds import Retrieval
from monolith_torch.tasks.task import Task, task_of


class Tasks(Sequence[Task]):
    """A task for each label. A model's output is [B, width]: each task's `columns`, side by side.

    >>> size = {"name": "size", "kind": "multiclass", "classes": ["S", "L"]}
    >>> tasks = Tasks(Features(["user"], labels=["click", size]))
    >>> tasks.width, tasks.predict(torch.zeros(1, 3))
    (3, {'click': tensor([0.5000]), 'size': tensor([[0.5000, 0.5000]])})
    """

    def __init__(self, features: Features) -> None:
        if any(label.kind == Retrieval.kind for label in features.label_specs):
            raise InputError("retrieval is no kind of label: give a TwoTower a binary label, or none")
        sides = features.sides
        labels = (
            [Label(sides.positives or "positive", kind=Retrieval.kind)] if sides else features.label_specs
        )
        self.features, self.names = features, tuple(label.name for label in labels)
        self._tasks = tuple(map(task_of, labels))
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

    def are_positive(self, batch: Batch) -> np.ndarray:
        """For retrieval: the rows that have an item, a weight above 0 and, if there is a label, a 1."""
        sides = self.features.sides
        assert sides is not None
        are = batch.ragged(sides.item).lengths > 0
        if sides.positives:
            assert batch.labels is not None
            place = self.features.labels.index(sides.positives)
            are &= batch.labels[:, place].numpy(force=True) == 1
            if own := batch.revisions:
                are &= (own.numbers == 0) | (own.labels[:, place] != 1)
        elif batch.revisions:
            are &= batch.revisions.numbers == 0
        return are if batch.weights is None else are & (batch.weights.numpy(force=True) > 0)

    def example_weights(self, batch: Batch) -> torch.Tensor:
        """[B]: the user's weight, times the number of examples that each stands for after sampling."""
        weights = sampling_weights(batch, self.features.label_specs)
        return weights if batch.weights is None else weights * batch.weights
