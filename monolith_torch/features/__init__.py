"""Feature and label specs, and the pipeline that encodes raw rows with them."""

from monolith_torch.features.buckets import Buckets, LogBuckets, QuantileBuckets
from monolith_torch.features.columns.ids import read_bags, read_ids
from monolith_torch.features.columns.raw import BadValueError, RawColumns
from monolith_torch.features.columns.tabulation import to_ids
from monolith_torch.features.columns.values import read_numbers
from monolith_torch.features.derived import Cross, Lookup
from monolith_torch.features.labels import Label
from monolith_torch.features.past.history import History
from monolith_torch.features.past.statistics import Statistic
from monolith_torch.features.pipeline import Features
from monolith_torch.features.ragged import Ragged
from monolith_torch.features.specs import Bag, Id, IdSpec, Number, NumberSpec, Sequence, Vector

__all__ = [
    "BadValueError",
    "Bag",
    "Buckets",
    "Cross",
    "Features",
    "History",
    "Id",
    "IdSpec",
    "Label",
    "LogBuckets",
    "Lookup",
    "Number",
    "NumberSpec",
    "QuantileBuckets",
    "Ragged",
    "RawColumns",
    "Sequence",
    "Statistic",
    "Vector",
    "read_bags",
    "read_ids",
    "read_numbers",
    "to_ids",
]
