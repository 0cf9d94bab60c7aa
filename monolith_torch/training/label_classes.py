"""A model that has met one class of a label has learned a constant. It is refused before it is saved."""

import logging
from collections.abc import Sequence

import numpy as np

from monolith_torch.data.dataset import Dataset
from monolith_torch.errors import InputError
from monolith_torch.features.batch import Batch
from monolith_torch.training.workers import WorkerGroup

logger = logging.getLogger(__name__)

# A label with one positive in 100,000 fails this on one stream in 22,000.
STREAM_PATIENCE = 1_000_000
_WARN_FROM = 1000


class LabelClasses:
    """No run is saved until `are_complete`, so one that is resumed after a step has had both of each."""

    def __init__(self) -> None:
        self.are_complete = False
        self._labels: Sequence[str] = ()
        self._counts: np.ndarray | int = 0  # [2, labels]: a stream's negatives and positives so far

    def require_in(self, data: Dataset) -> None:
        """Read only until both classes of every label have come."""
        labels, counts = data.features.labels, self._counts
        self.are_complete |= not all(label.is_binary for label in data.features.label_specs)
        for window in () if self.are_complete else data.windows():
            examples = data.encode(window)
            counts = counts + _count(np.stack([examples[label].to_numpy() for label in labels], axis=1))
            if np.all(counts):
                self.are_complete = True
                return
        if np.any(counts) and not self.are_complete:
            raise InputError(f"{data.name}: {_complaint(labels, counts)}")

    def witness(self, batch: Batch | None, labels: Sequence[str], workers: WorkerGroup) -> None:
        """A stream's next step. Every worker calls this."""
        if self.are_complete:
            return
        own = np.empty((0, len(labels))) if batch is None or batch.labels is None else batch.labels.numpy()
        before = self._examples
        added = np.sum(workers.gather_numbers(_count(own).ravel().tolist()), axis=0, dtype=np.int64)
        self._labels, self._counts = labels, self._counts + added.reshape(2, -1)
        self.are_complete = bool(np.all(self._counts))
        if self._examples >= STREAM_PATIENCE:
            self.check()
        elif before < _WARN_FROM <= self._examples and not self.are_complete:
            logger.warning("Nothing is saved or published yet: %s.", _complaint(labels, self._counts))

    def check(self) -> None:
        if self._examples and not self.are_complete:
            raise InputError(f"nothing is saved: {_complaint(self._labels, self._counts)}")

    @property
    def _examples(self) -> int:
        return int(np.sum(self._counts)) // max(1, len(self._labels))


def _count(labels: np.ndarray) -> np.ndarray:
    return np.stack([(labels == 0).sum(axis=0), (labels == 1).sum(axis=0)])


def _complaint(labels: Sequence[str], counts: np.ndarray | int) -> str:
    label, (negatives, positives) = next(
        each for each in zip(labels, np.transpose(counts), strict=True) if not each[1].all()
    )
    return (
        f"the label {label!r} is {int(positives > 0)} in all {negatives + positives:,} training examples, "
        "so the model would learn a constant. It needs examples of both 0 and 1"
    )
