"""How well the outputs put positives above negatives, over all examples."""

import numpy as np

from monolith_torch.metrics.histogram import HistogramMetric


class Auc(HistogramMetric):
    """The area under the ROC curve, named "auc".

    It is exact up to 65,536 distinct outputs. Beyond that, neighbouring outputs are pooled into bins.
    """

    name, higher_is_better, kinds = "auc", True, ("binary",)

    def compute(self) -> float | None:
        aucs, weights = self.histogram.aucs()
        return float(aucs[0]) if weights.any() else None


class AveragePrecision(HistogramMetric):
    """Average precision, the area under the precision-recall curve, named "pr_auc".

    It is exact up to 65,536 distinct outputs. Beyond that, neighbouring outputs are pooled into bins.
    """

    name, higher_is_better, kinds = "pr_auc", True, ("binary",)

    def compute(self) -> float | None:
        positives, weights = self.histogram.totals[::-1], self.histogram.weights[::-1]
        if not positives.any() or np.isnan(self.histogram.values).any():
            return None
        return np.average(positives.cumsum() / weights.cumsum(), weights=positives)
