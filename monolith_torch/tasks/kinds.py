"""The built-in tasks."""

import torch
from torch.nn import functional

from monolith_torch.features.labels import BINARY, MULTICLASS, REGRESSION
from monolith_torch.metrics.top_k import RETRIEVAL
from monolith_torch.tasks.baselines import ClassRates, Moments, Rate
from monolith_torch.tasks.task import Task


class Binary(Task):
    """Binary classification, with log loss. The output is a logit, and the prediction the probability of a 1.

    Args:
        label: A label of the kind "binary".
    """

    kind, baseline, fits_mean = BINARY, Rate, True
    default_metrics = ("auc", "logloss", "ne", "calibration", "gauc")

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.binary_cross_entropy_with_logits(outputs.squeeze(1), targets, reduction="none")

    def predict(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs[:, 0].sigmoid()

    def after_sampling(self, outputs: torch.Tensor, negative_rates: torch.Tensor) -> torch.Tensor | None:
        """Keeping a fraction of the negatives divides the odds by that fraction."""
        return outputs - negative_rates.log()[:, None] if self.fits_mean and self.label.is_binary else None


class Regression(Task):
    """Regression, with squared error. The output is the prediction, in the label's own units.

    Args:
        label: A label of the kind "regression".
    """

    kind, baseline, fits_mean = REGRESSION, Moments, True
    default_metrics = ("rmse", "mae")

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (outputs.squeeze(1) - targets).square()

    def predict(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs[:, 0]


class Multiclass(Task):
    """Multi-class classification, with cross entropy.

    There is a logit for each of `label.classes`, and the prediction is the probability of each.

    Args:
        label: A label of the kind "multiclass".
    """

    kind, baseline, fits_mean = MULTICLASS, ClassRates, True
    default_metrics = ("accuracy", "logloss")

    @property
    def width(self) -> int:
        return len(self.label.classes or ())

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(outputs, targets.long(), reduction="none")

    def predict(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs.softmax(dim=1)


class Retrieval(Task):
    """The task of a retrieval model: cross entropy over candidate items. The prediction is a score.

    Retrieval models create it themselves, and a `Label` cannot have this kind.

    Args:
        label: A placeholder that names the positives.
    """

    kind = RETRIEVAL
    default_metrics = ("recall@10", "ndcg@10")

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(outputs, targets, reduction="none")

    def predict(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs[:, 0]

    def loss_arguments(
        self, outputs: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return outputs, targets
