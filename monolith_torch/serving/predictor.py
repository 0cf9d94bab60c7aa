"""A trained model behind its feature pipeline: raw values in, probabilities out."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from monolith_torch.data.dataset import Dataset
from monolith_torch.features import Features
from monolith_torch.features.batch import Batch
from monolith_torch.models.scoring import logits_of
from monolith_torch.nn.devices import device_of
from monolith_torch.tasks import Tasks

_BATCH_SIZE = 8192


class Predictor:
    """`model` is the `nn.Module`, and `features` what it reads."""

    def __init__(self, model: nn.Module, features: Features, data_kind: str) -> None:
        self.model, self.features, self.data_kind = model, features, data_kind

    def __repr__(self) -> str:
        return f"<Predictor of {type(self.model).__name__}: {self.features}>"

    def predict(self, data: Any) -> np.ndarray:
        """The probabilities, as [rows] or, with several labels, as [rows, labels].

        `data` is a data set, a DataFrame, an Arrow table, records, or a mapping of columns in which a scalar
        stands for every row: `{"user_id": 196, "movie_id": [50, 181]}`.
        """
        features = self.features
        tables = (
            data.with_features(features).raw() if isinstance(data, Dataset) else [features.tabulate(data)]
        )
        probabilities = np.concatenate(
            [self.predict_encoded(features.encode(raw, labelled=False)) for raw in tables]
        )
        return probabilities[:, 0] if len(self.features.labels) == 1 else probabilities

    @torch.no_grad()
    def predict_encoded(self, examples: pa.Table) -> np.ndarray:
        """[rows, labels], for what `features.encode` returned."""
        labels, device = len(self.features.labels), device_of(self.model)
        probabilities = np.empty((len(examples), labels), np.float32)
        for start in range(0, len(examples), _BATCH_SIZE):
            batch = Batch.from_arrow(self.features, examples.slice(start, _BATCH_SIZE))
            logits = logits_of(self.model, batch.to(device), Tasks(self.features))
            probabilities[start : start + len(batch)] = logits.sigmoid().numpy(force=True)
        return probabilities
