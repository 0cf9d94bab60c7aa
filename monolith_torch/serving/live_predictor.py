"""A predictor that follows a run while it trains."""

import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
from torch import nn

from monolith_torch.features import Features
from monolith_torch.serving.replica.polling import Poller
from monolith_torch.serving.replica.replica import Replica
from monolith_torch.serving.replica.version import Version

if TYPE_CHECKING:
    import pandas as pd


class LivePredictor:
    """Like `Predictor`, for any number of threads. Each call is answered by one version of the model.

    It follows until it is closed, or until nothing refers to it.
    """

    def __init__(self, replica: Replica, refresh: Callable[[], None], poll_seconds: float) -> None:
        self._replica, self._poller = replica, Poller(refresh, poll_seconds)
        self._poller.start()
        self._close = weakref.finalize(self, self._poller.close)

    @property
    def version(self) -> Version | None:
        """What is being served, with its `.number` and training `.step`. None until the run has a model."""
        return self._replica.version

    @property
    def model(self) -> nn.Module:
        return self._replica.held[1].model

    @property
    def features(self) -> Features:
        return self._replica.held[1].features

    @property
    def data_kind(self) -> str:
        return self._replica.held[1].data_kind

    @property
    def columns(self) -> list[str]:
        return self._replica.held[1].columns

    def predict(self, data: Any) -> np.ndarray:
        """See `Predictor.predict`."""
        with self._replica.turn():
            return self._replica.held[1].predict(data)

    def predict_by_label(self, data: Any) -> dict[str, np.ndarray]:
        with self._replica.turn():
            return self._replica.held[1].predict_by_label(data)

    def predict_encoded(self, examples: pa.Table) -> np.ndarray:
        with self._replica.turn():
            return self._replica.held[1].predict_encoded(examples)

    def recommend(
        self,
        queries: Any = None,
        k: int = 10,
        *,
        exclude: Any = None,
        allowed: Any = None,
        similar_to: Any = None,
    ) -> "pd.DataFrame":
        """See `Predictor.recommend`."""
        with self._replica.holding() as predictor:
            return predictor.recommend(queries, k, exclude=exclude, allowed=allowed, similar_to=similar_to)

    def refresh(self) -> None:
        """Catch up with all that the trainer has committed. A damaged file raises `CorruptFileError`."""
        self._poller.refresh()
        self._replica.upkeep(math.inf)

    def close(self) -> None:
        """Stop following. The model goes on answering, and `refresh` still works."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
