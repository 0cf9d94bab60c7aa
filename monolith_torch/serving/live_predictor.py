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
    """A predictor that follows a run while it trains, as `mt.load(run_dir, follow=True)` returns it.

    A background thread applies new deltas and snapshots until the predictor is closed or garbage-collected.
    Any number of threads may call it, and each call is answered by a single version of the model. As a
    context manager, it closes on exit. Until the run has a model, `version` is None, and predicting or
    reading the other properties raises `InputError`.
    """

    def __init__(self, replica: Replica, refresh: Callable[[], None], poll_seconds: float) -> None:
        self._replica, self._poller = replica, Poller(refresh, poll_seconds)
        self._poller.start()
        self._close = weakref.finalize(self, self._poller.close)

    @property
    def version(self) -> Version | None:
        """The version being served, with its `number` and training `step`. None until the run has a model."""
        return self._replica.version

    @property
    def model(self) -> nn.Module:
        """The current module. The background thread updates it in place, or replaces it on a reload."""
        return self._replica.loaded.predictor.model

    @property
    def features(self) -> Features:
        """The feature pipeline that the current model was trained with."""
        return self._replica.loaded.predictor.features

    @property
    def data_kind(self) -> str:
        """The kind of data that the model was trained on, such as `files` or `movielens`."""
        return self._replica.loaded.predictor.data_kind

    @property
    def columns(self) -> list[str]:
        """The names of the columns that `predict` returns."""
        return self._replica.loaded.predictor.columns

    def predict(self, data: Any) -> np.ndarray:
        """Predict from raw feature values with the current version of the model.

        Args:
            data: A data set, DataFrame, Arrow table, list of records, or mapping of columns in which a scalar
                applies to every row.

        Returns:
            A float32 array `[rows, columns]`, or `[rows]` if there is one column. A binary label has one
                column of probabilities, a regression one in the label's units, and a multi-class label one
                for each class.

        Raises:
            InputError: The run has no model yet, a column is missing, or a value cannot be read.
        """
        with self._replica.locked() as predictor:
            return predictor.predict(data)

    def predict_by_label(self, data: Any) -> dict[str, np.ndarray]:
        """Predict as `predict` does, and split the result by label.

        Args:
            data: The rows to score, in any form that `predict` accepts.

        Returns:
            For each label, a float32 array `[rows]`, or `[rows, classes]` for a multi-class label.

        Raises:
            InputError: The run has no model yet, a column is missing, or a value cannot be read.
        """
        with self._replica.locked() as predictor:
            return predictor.predict_by_label(data)

    def predict_encoded(self, examples: pa.Table) -> np.ndarray:
        """Predict from examples that are already encoded.

        Args:
            examples: What `features.encode` returned.

        Returns:
            A float32 array `[rows, columns]`, even if there is only one column.
        """
        with self._replica.locked() as predictor:
            return predictor.predict_encoded(examples)

    def recommend(
        self,
        queries: Any = None,
        k: int = 10,
        *,
        exclude: Any = None,
        allowed: Any = None,
        similar_to: Any = None,
    ) -> "pd.DataFrame":
        """Find the best items of a retrieval model's catalogue for each query, with the current version.

        Args:
            queries: The query-side columns, in any form that `predict` accepts.
            k: The most items to return for each query.
            exclude: Items to leave out: a list for each query, a dict of lists by user, or a data set or
                DataFrame of users and their items.
            allowed: The only items that may be recommended.
            similar_to: Items to use in place of `queries`. Each gets the other items most similar to it.

        Returns:
            Up to `k` rows for each query, best first. The columns are `query` (its position, from 0), `rank`
                (from 1), the item feature's name, and `score` (float32).

        Raises:
            InputError: The run has no model yet or is not a retrieval model, both or neither of `queries`
                and `similar_to` are given, or a value cannot be read.
        """
        with self._replica.locked() as predictor:
            return predictor.recommend(queries, k, exclude=exclude, allowed=allowed, similar_to=similar_to)

    def refresh(self) -> None:
        """Apply everything that the trainer has committed, without waiting for the background thread.

        Raises:
            InputError: A file of the run is damaged. The newest intact version stays in use.
        """
        self._poller.refresh()
        self._replica.upkeep(math.inf)

    def close(self) -> None:
        """Stop the background thread. The model still predicts, and `refresh` still updates it."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
