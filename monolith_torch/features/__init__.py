"""What a model sees of a row: the feature specs, and the one pipeline that runs them."""

from monolith_torch.features.buckets import Buckets, LogBuckets, QuantileBuckets
from monolith_torch.features.columns.raw import BadValueError
from monolith_torch.features.derived import Cross, Lookup
from monolith_torch.features.labels import Label
from monolith_torch.features.pipeline import Features
from monolith_torch.features.specs import Bag, Id, Number, Sequence
from monolith_torch.features.statistics import Statistic

__all__ = [
    "BadValueError",
    "Bag",
    "Buckets",
    "Cross",
    "Features",
    "Id",
    "Label",
    "LogBuckets",
    "Lookup",
    "Number",
    "QuantileBuckets",
    "Sequence",
    "Statistic",
]
