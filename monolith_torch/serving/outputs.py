"""What a model predicts for each label, and the names under which files and answers hold it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from monolith_torch.tasks import Tasks

_PREFIX = "prediction"


@dataclass(frozen=True)
class LabelOutput:
    """One label's `columns` of the predictions. If there are several, `classes` names each."""

    label: str
    columns: slice
    classes: tuple[Any, ...] | None

    @property
    def name(self) -> str:
        return f"{_PREFIX}_{self.label}"

    def of(self, predictions: np.ndarray) -> np.ndarray:
        """[rows], or [rows, classes]."""
        return np.ascontiguousarray(predictions[:, self.columns if self.classes else self.columns.start])


def label_outputs(tasks: Tasks) -> list[LabelOutput]:
    """Find each task's width by a trial prediction. Columns that are not classes are numbered."""
    outputs, start = [], 0
    for task, predicted in zip(tasks, tasks.predict(torch.zeros(1, tasks.width)).values(), strict=True):
        width, classes = predicted.numel(), task.label.classes or ()
        names = None if width == 1 else tuple(classes if len(classes) == width else range(width))
        outputs.append(LabelOutput(task.name, slice(start, start := start + width), names))
    return outputs


def column_names(outputs: Sequence[LabelOutput]) -> list[str]:
    """`prediction` if it is the only one; else `prediction_<label>` and `prediction_<label>_<class>`."""
    if len(outputs) == 1 and not outputs[0].classes:
        return [_PREFIX]

    def named(separator: str) -> list[str]:
        return [
            output.name if each is None else f"{output.name}{separator}{each}"
            for output in outputs
            for each in output.classes or [None]
        ]

    # The class "b" of a label "a" must not take the name of a label "a_b".
    names = named("_")
    return names if len(set(names)) == len(names) else named(":")
