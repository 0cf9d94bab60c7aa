"""Putting a list of items into a retrieval model's catalogue."""

from typing import TYPE_CHECKING, cast

from monolith_torch.data.dataset import Dataset
from monolith_torch.models.retrieval.base import RetrievalModel
from monolith_torch.training.callbacks.callback import Callback, Stage

if TYPE_CHECKING:
    from monolith_torch.training.trainer import Trainer


class ItemList(Callback):
    """Adds items after each batch pass and before an online one, since the list's age lies between."""

    def __init__(self, items: Dataset) -> None:
        self._items, self._is_online = items, False

    def on_start(self, trainer: "Trainer", stage: Stage) -> None:
        self._is_online = stage.stream is not None
        if self._is_online:
            self._add(trainer)

    def on_end(self, trainer: "Trainer") -> None:
        if not (self._is_online or trainer.stopped):
            self._add(trainer)

    def _add(self, trainer: "Trainer") -> None:
        cast(RetrievalModel, trainer.model).add_items(self._items)
        if trainer.step:
            trainer.save()
