"""Evaluation metrics, which use the examples' weights and can be merged across workers."""

from monolith_torch.metrics.calibration import CalibrationCurve
from monolith_torch.metrics.grouped import GroupedAuc
from monolith_torch.metrics.metric import MeanMetric, Metric, Scored
from monolith_torch.metrics.pointwise import (
    Accuracy,
    CalibrationRatio,
    LogLoss,
    Mae,
    NormalizedEntropy,
    Rmse,
    RSquared,
)
from monolith_torch.metrics.ranking import Auc, AveragePrecision
from monolith_torch.metrics.top_k import Ndcg, Recall

__all__ = [
    "Accuracy",
    "Auc",
    "AveragePrecision",
    "CalibrationCurve",
    "CalibrationRatio",
    "GroupedAuc",
    "LogLoss",
    "Mae",
    "MeanMetric",
    "Metric",
    "Ndcg",
    "NormalizedEntropy",
    "RSquared",
    "Recall",
    "Rmse",
    "Scored",
]
