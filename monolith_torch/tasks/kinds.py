"""The built-in tasks."""

import torch
from torch.nn import functional

from monolith_torch.features.labels import BINARY, MULTICLASS, REGRESSION
from monolith_torch.tasks.task import Task


class Binary(Task):
    """The output is a logit, and the prediction the chance of a 1."""

    kind = BINARY
    default_metrics = ("auc", "logloss", "ne", "calibration", "gauc")

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.binary_cross_entropy_with_logits(outputs.squeeze(1), targets, reduction="none")

    def predict(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs[:, 0].sigmoid()


class Regression(Task):
    """The output is the prediction, in the label's own units."""

    kind = REGRESSION
    default_metrics = ("rmse", "mae")

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (outputs.squeeze(1) - targets).square()

    def predict(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs[:, 0]


class Multiclass(Task):
    """There is a logit for each of `label.classes`, and the prediction is the chance of each."""

    kind = MULTICLASS
    default_metrics = ("accuracy", "logloss")

    @property
    def width(self) -> int:
        return len(self.label.classes or ())

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(outputs, targets.long(), reduction="none")

    def predict(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs.softmax(dim=1)
