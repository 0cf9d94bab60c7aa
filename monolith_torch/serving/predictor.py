"""A trained model behind its feature pipeline: raw values in, predictions out."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from monolith_torch.checkpoint.saved_model import original
from monolith_torch.data.dataset import Dataset
from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.features.batch import Batch
from monolith_torch.metrics.metric import MetricChoice
from monolith_torch.models.retrieval.base import RetrievalModel
from monolith_torch.models.scoring import logits_of
from monolith_torch.nn.devices import device_of
from monolith_torch.nn.past.past import pasts_in
from monolith_torch.retrieval.ranks import Ranks
from monolith_torch.retrieval.recommender import Recommender, SecondStage
from monolith_torch.retrieval.seen import SeenItems
from monolith_torch.retrieval.vectors import check_index
from monolith_torch.serving.outputs import LabelOutput, column_names, label_outputs
from monolith_torch.serving.unknown_ids import UnknownIds
from monolith_torch.tasks import Tasks
from monolith_torch.tasks.evaluation import scoring_batch_size, to_metrics, weighted_as
from monolith_torch.tasks.importance import importance_rows, permutation_importance
from monolith_torch.tasks.segments import evaluation_of

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

# A program that asks for a few rows at a time should not pay for counting them, past its first calls.
_COUNTED_CALLS, _COUNTED_ROWS = 8, 1000


@dataclass(frozen=True)
class Recommending:
    """How a retrieval model's catalogue is searched, and what orders the items that are found."""

    index: str = "exact"
    ranker: SecondStage | None = None

    def __post_init__(self) -> None:
        check_index(self.index)


_DEFAULT_SEARCH = Recommending()


class Predictor:
    """A trained model with its feature pipeline, as `mt.load` returns it.

    Attributes:
        model: The `nn.Module`, in eval mode.
        features: What the model reads from each row.
        unknown_ids: For each feature, the fraction of ids that had no embedding, in the last call that
            counted them.
    """

    def __init__(
        self,
        model: nn.Module,
        features: Features,
        data_kind: str,
        recommending: Recommending | None = _DEFAULT_SEARCH,
    ) -> None:
        """`recommending` is None where the rows are on serving shards."""
        self._recommending = recommending
        self.model, self.features, self.data_kind = model, features, data_kind
        self.unknown_ids: dict[str, float] = {}
        self.counts_ids = False  # a server counts them in a way of its own
        self._calls, self._warned = 0, set[str]()

    def __repr__(self) -> str:
        return f"<Predictor of {type(self.model).__name__}: {self.features}>"

    @cached_property
    def tasks(self) -> Tasks:
        return Tasks(self.features)

    @cached_property
    def outputs(self) -> list[LabelOutput]:
        return label_outputs(self.tasks)

    @property
    def columns(self) -> list[str]:
        """The names of the columns that `predict` returns, as the `predict` command writes them."""
        return column_names(self.outputs)

    @cached_property
    def recommender(self) -> Recommender:
        if not isinstance(model := original(self.model), RetrievalModel):
            raise InputError(
                f"a {type(model).__name__} ranks items that it is given, and has no catalogue to recommend "
                "from: train a TwoTower (model=two_tower), and give it this run as its `ranker`"
            )
        if self._recommending is None:
            raise InputError("recommending needs the catalogue in one process: serve a run_dir, not shards")
        return Recommender(model, self._recommending.index, self._recommending.ranker)

    def prepare_to_recommend(self) -> Recommender | None:
        """Index any catalogue now. Options for recommending are refused if there is none."""
        is_asked = self._recommending not in (None, _DEFAULT_SEARCH)
        return self.recommender if is_asked or (self.features.sides and self._recommending) else None

    def recommend(
        self,
        queries: Any = None,
        k: int = 10,
        *,
        exclude: Any = None,
        allowed: Any = None,
        similar_to: Any = None,
    ) -> "pd.DataFrame":
        """Find the best items for each query in a retrieval model's catalogue.

        Args:
            queries: The columns of the query's features, in any form that `predict` takes.
            k: How many items each query gets.
            exclude: The items to leave out: a list for each query, or a data set of users and their items.
            allowed: The only items that may be recommended.
            similar_to: Items, in place of `queries`. Each gets the other items that are most like it.

        Returns:
            Up to `k` rows for each query, with the columns `query` (its row number), `rank` (from 1), the
                item (named as its feature, and spelled as in the data) and `score`.

        Raises:
            InputError: If the model is a ranking model, or a query lacks a column or has a bad value.
        """
        is_counted = self.counts_ids and queries is not None and self._calls < _COUNTED_CALLS
        with self.counting_queries() if is_counted else nullcontext():
            found = self.recommender.recommend(
                queries, k, exclude=exclude, allowed=allowed, similar_to=similar_to
            )
        return found.to_pandas(use_threads=False)

    @contextmanager
    def counting_queries(self) -> Iterator[None]:
        """A user whose id is spelled otherwise than in training would get the popular items in silence."""
        recommender = self.recommender
        unknown = UnknownIds(self.model, self.features.query_side)
        recommender.watch = unknown.add
        try:
            yield
        finally:
            recommender.watch = None
        self._report_unknown(unknown)

    def predict(self, data: Any) -> np.ndarray:
        """Predict for raw rows. An id that the model does not know has an embedding of zeros.

        Args:
            data: A data set, a DataFrame, an Arrow table, a list of records, or a mapping of columns in which
                a scalar stands for every row: `{"user_id": 196, "movie_id": [50, 181]}`.

        Returns:
            float32 `[rows, len(columns)]`, or `[rows]` if there is one column. A binary label has a column
                with its probability, a regression label one with a value in the label's units, and a
                multi-class label a probability for each of its `classes`, in their order.

        Raises:
            InputError: If a column is missing or has a bad value. The message names the column and the row.
        """
        predictions = self._predict_raw(data)
        return predictions[:, 0] if predictions.shape[1] == 1 else predictions

    def predict_by_label(self, data: Any) -> dict[str, np.ndarray]:
        """Predict for raw rows, with an array for each label.

        Args:
            data: Rows in any form that `predict` takes.

        Returns:
            For each label's name, float32 `[rows]`, or `[rows, classes]` for a multi-class label.
        """
        predictions = self._predict_raw(data)
        return {output.label: output.of(predictions) for output in self.outputs}

    @torch.no_grad()
    def predict_encoded(self, examples: pa.Table) -> np.ndarray:
        """`[rows, columns]`, for what `features.encode` returned."""
        tasks, device = self.tasks, device_of(self.model)
        predictions = np.empty((len(examples), self.outputs[-1].columns.stop), np.float32)
        size = scoring_batch_size(tasks)
        for start in range(0, len(examples), size):
            batch = Batch.from_arrow(self.features, examples.slice(start, size))
            predicted = tasks.predict(logits_of(self.model, batch.to(device), tasks))
            for output in self.outputs:
                own, place = predicted[output.label], predictions[start : start + size, output.columns]
                if own.numel() != place.size or 1 < len(batch) != len(own):
                    raise InputError(
                        f"{tasks[output.label]}.predict must return a row for each of {len(batch)} examples, "
                        f"and returned {list(own.shape)}"
                    )
                place[:] = own.numpy(force=True).reshape(place.shape)
        return predictions

    @torch.no_grad()
    def evaluate(
        self,
        data: Dataset,
        *,
        by: str | None = None,
        metrics: Iterable[MetricChoice] = (),
        seen: Dataset | Sequence[Dataset] = (),
        importance: bool | int = False,
    ) -> dict[str, Any]:
        """Score the model on labelled rows. Unlike a trainer, it cannot leave out rows that it trained on.

        Args:
            data: The rows, with their labels.
            by: A column. The metrics are then given for each of its values.
            metrics: Metrics to report besides each label's default ones, by name or as a `Metric`.
            seen: For retrieval, data sets with the items to leave out for each user.
            importance: Whether to give each feature's permutation importance, from up to 100,000 rows or
                from this many.

        Returns:
            What `Trainer.evaluate` returns.

        Raises:
            InputError: If a column is missing or has a bad value, or a metric suits no label.
        """
        if not isinstance(data, Dataset):
            raise InputError(f"expected a data set, such as one of mt.data.frame, not {type(data).__name__}")
        sample_size, metrics = importance_rows(importance, by, self.features), to_metrics(metrics)
        data = data.with_features(weighted_as(data.features, self.features))
        evaluation, device = evaluation_of(data, metrics, by), device_of(self.model)
        ranks = None
        if self.features.sides or seen:
            logs = [
                each.with_features(self.features) for each in ([seen] if isinstance(seen, Dataset) else seen)
            ]
            recommender = self.recommender
            ranks = Ranks(
                recommender.model, recommender.index, evaluation, list(map(SeenItems.positives_in, logs))
            )
        past = next(iter(pasts_in(self.model)), None)
        batches_of: Any = past.index(data).batches if past and data.features.past else Dataset.batches
        outputs_of = ranks or (lambda batch: logits_of(self.model, batch.to(device), self.tasks))
        for batch in batches_of(data, scoring_batch_size(self.tasks)):
            evaluation.add(outputs_of(batch), batch)
        unknown = UnknownIds(self.model, data.features)
        if unknown.has_tables:
            for _, raw, encoded in data._checked():
                unknown.add(raw, encoded)
        self._report_unknown(unknown)
        if sample_size:
            return permutation_importance(
                data, sample_size, metrics, batches_of, outputs_of, evaluation.result()
            )
        return evaluation.result()

    def _predict_raw(self, data: Any) -> np.ndarray:
        features = self.features
        features.past.check_request(data, features)
        tables = (
            data.with_features(features).raw() if isinstance(data, Dataset) else [features.tabulate(data)]
        )
        parts, unknown = [], None
        for raw in tables:
            parts.append(self.predict_encoded(encoded := features.encode(raw, labelled=False)))
            if (
                unknown is None
                and self.counts_ids
                and (self._calls < _COUNTED_CALLS or isinstance(data, Dataset) or len(raw) >= _COUNTED_ROWS)
            ):
                unknown = UnknownIds(self.model, features)
            if unknown:
                unknown.add(raw, encoded)
        if unknown:
            self._report_unknown(unknown)
        return np.concatenate(parts)

    def _report_unknown(self, unknown: UnknownIds) -> None:
        self._calls, self.unknown_ids = self._calls + 1, unknown.shares()
        for name, warning in unknown.warnings().items():
            if name not in self._warned:
                self._warned.add(name)
                logger.warning("%s", warning)
