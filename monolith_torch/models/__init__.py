"""Models on any `Features`. A ranking model turns a `Batch` into logits; a retrieval model finds items."""

from monolith_torch.models.base import Model
from monolith_torch.models.dcn import DCNv2
from monolith_torch.models.deepfm import DeepFM
from monolith_torch.models.din import DIN
from monolith_torch.models.dlrm import DLRM
from monolith_torch.models.linear import LogisticRegression, WideAndDeep
from monolith_torch.models.mmoe import MMoE
from monolith_torch.models.multi_tower import MultiTower
from monolith_torch.models.retrieval.sasrec import SASRec
from monolith_torch.models.retrieval.two_tower import TwoTower

__all__ = [
    "DIN",
    "DLRM",
    "DCNv2",
    "DeepFM",
    "LogisticRegression",
    "MMoE",
    "Model",
    "MultiTower",
    "SASRec",
    "TwoTower",
    "WideAndDeep",
]
