"""One-hot encoding for vocabularies of around 100 million values, on one machine or on Spark."""

from monolith_torch.encoding.index import FeatureIndex
from monolith_torch.encoding.job import encode
from monolith_torch.encoding.report import EncodingReport

__all__ = ["EncodingReport", "FeatureIndex", "encode"]
