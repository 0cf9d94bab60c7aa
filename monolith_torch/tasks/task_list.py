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
    """The tasks of a model: a sequence with one for each label, indexed by position or by name.

    A model's output is `[batch, width]`, with each task's columns in the order of the labels.

    Args:
        features: The features whose labels are to be predicted.

    Attributes:
        names: The labels' names.
        width: The number of columns of the output.
        columns: Each task's slice of those columns.

    Raises:
        InputError: No task is registered for a label's kind.

    Examples:
        >>> size = {"name": "size", "kind": "multiclass", "classes": ["S", "L"]}
        >>> tasks = Tasks(Features(["user"], labels=["click", size]))
        >>> tasks.width, tasks.predict(torch.zeros(1, 3))
        (3, {'click': tensor([0.5000]), 'size': tensor([[0.5000, 0.5000]])})
    """

    def __init__(self, features: Features) -> None:
        if any(label.kind == Retrieval.kind for label in features.label_specs):
            raise InputError("retrieval is not a kind of label: give a TwoTower a binary label, or none")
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
        """Returns a task by its position or its label's name."""
        return (
            dict(zip(self.names, self._tasks, strict=True))[key] if isinstance(key, str) else self._tasks[key]
        )

    def __repr__(self) -> str:
        return f"Tasks({', '.join(map(repr, self))})"

    def split(self, outputs: torch.Tensor) -> dict[str, torch.Tensor]:
        """Splits a model's output by label.

        Args:
            outputs: The output, as `[batch, width]`.

        Returns:
            A view of shape `[batch, task.width]` for each label's name.
        """
        return {name: outputs[:, columns] for name, columns in zip(self.names, self.columns, strict=True)}

    def predict(self, outputs: torch.Tensor) -> dict[str, torch.Tensor]:
        """Converts a model's output to each label's predictions.

        Args:
            outputs: The output, as `[batch, width]`.

        Returns:
            For each label's name, `[batch]` or, for a multi-class label, `[batch, classes]`.
        """
        return {
            task.name: task.predict(own) for task, own in zip(self, self.split(outputs).values(), strict=True)
        }

    def are_positive(self, batch: Batch) -> np.ndarray:
        """For retrieval, returns a mask of the rows with an item, a weight above 0 and, if labelled, a 1."""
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
        """Returns `[batch]`: each example's weight, times the number that it represents after sampling."""
        weights = sampling_weights(batch, self.features.label_specs)
        return weights if batch.weights is None else weights * batch.weights
