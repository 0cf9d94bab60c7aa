"""The training step and the scoring of a retrieval model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from monolith_torch.checkpoint.saved_model import original
from monolith_torch.data.dataset import Dataset
from monolith_torch.features.batch import Batch
from monolith_torch.models.retrieval.base import RetrievalModel
from monolith_torch.nn.retrieval.catalogue import Sightings
from monolith_torch.retrieval.item_index import ItemIndex
from monolith_torch.retrieval.ranks import Ranks
from monolith_torch.retrieval.seen import SeenItems
from monolith_torch.retrieval.side_check import SideCheck
from monolith_torch.table.change import Shard
from monolith_torch.tasks.evaluation import Evaluation
from monolith_torch.training.divergence import diverged
from monolith_torch.training.pace.batch_sizes import BASE_SIZE
from monolith_torch.training.step import TrainStep, evaluating

_ROWS_AT_ONCE = 65_536
_ROWS_A_KEY = 2  # batches grouped by key are this much larger, since their rows are correlated


class RetrievalStep(TrainStep):
    """A step returns each row's loss, with NaN for a row that is not a positive."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._towers = cast(RetrievalModel, original(self.model))
        self.batch_sizes.most = BASE_SIZE  # a step's work is the square of its batch
        self.batch_sizes.factor = _ROWS_A_KEY if self._towers.grouped_by else 1
        self._check = SideCheck(self._towers.features, self._towers.query_features)
        self._owns = Shard(self._workers.share.index, self._workers.share.count).owns
        self._is_resumed = False
        self._seen: dict[str, SeenItems] = {}

    def step(self, batch: Batch | None) -> torch.Tensor | None:
        if batch is not None and not self._is_resumed:
            self._check.add(batch)
        losses = super().step(batch)
        # Every worker receives all rows and writes only its own items, so no count is lost.
        parts = self._workers.gather(None if batch is None else self._towers.sightings(batch))
        self._towers.take_in(Sightings.joined(list(filter(None, parts))), self._owns)
        return losses

    def mixed(self, data: Dataset, seed: int) -> Dataset:
        key = self._towers.grouped_by
        return data.shuffled_by(key, seed) if key else super().mixed(data, seed)

    def after_reordering(self, data: Dataset) -> None:
        """Record the items again in the data's order, which without timestamps gives their latest values."""
        if data.features.timestamp is None and len(self._towers.catalogue.columns) > 1:
            for batch in data.batches(_ROWS_AT_ONCE):
                seen = self._towers.sightings(batch)
                self._towers.take_in(
                    replace(seen, examples=0, are_positive=seen.are_positive & False), self._owns
                )

    def check_before_saving(self) -> None:
        self._workers.wait_for_all()  # until each has written its items
        self._check.check()
        if (batch := self._last_batch) is not None:
            with torch.no_grad(), evaluating([self.model]):
                _check_finite(self._towers.forward(batch))

    def scorer(
        self, model: nn.Module, evaluation: Evaluation, seen: Sequence[Dataset]
    ) -> Callable[[Batch], torch.Tensor]:
        seen = seen if self._towers.sides.user else ()
        for data in seen:
            if data.fingerprint not in self._seen:
                self._seen[data.fingerprint] = SeenItems.positives_in(data)
        parts = [self._seen[data.fingerprint] for data in seen]
        towers = cast(RetrievalModel, original(model))
        return Ranks(towers, ItemIndex(towers), evaluation, parts)

    @torch.no_grad()
    def outputs_of(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        rows, logits, targets = cast(RetrievalModel, model).contrast(batch := batch.to(self.device))
        weights = None if batch.weights is None else batch.weights[rows]
        return _by_row(self._objective.of_rows(logits, targets, weights), rows, len(batch))

    def prepare(self, batch: Batch) -> None:
        """Do nothing, because the rows that a step looks up depend on the steps before it."""

    def prefetch(self, batch: Batch, submit: Any) -> None:
        """Do nothing, for the same reason as `prepare`."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._is_resumed = True

    def _backward(self, batch: Batch | None) -> torch.Tensor | None:
        if batch is None:
            return None
        rows, logits, targets = self._towers.contrast(batch)
        weights = None if batch.weights is None else batch.weights[rows]
        losses = self._objective.of_rows(logits, targets, weights)
        _check_finite(losses)
        ((losses if weights is None else losses * weights).sum() * self._scale).backward()
        return _by_row(losses.detach(), rows, len(batch))


def _by_row(losses: torch.Tensor, rows: torch.Tensor, size: int) -> torch.Tensor:
    return losses.new_full((size,), np.nan).index_put((rows,), losses)[:, None]


def _check_finite(values: torch.Tensor) -> None:
    if not values.isfinite().all():
        diverged("its scores are not finite")
