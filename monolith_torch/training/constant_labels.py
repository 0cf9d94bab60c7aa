"""Rejecting data in which a label has only one value, from which a model would learn a constant."""

import logging
from collections.abc import Sequence

import numpy as np

from monolith_torch.data.dataset import Dataset
from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.features.batch import Batch
from monolith_torch.tasks import Tasks
from monolith_torch.training.workers import WorkerGroup

logger = logging.getLogger(__name__)

# A label with one positive in 100,000 fails this on one stream in 22,000.
STREAM_PATIENCE = 1_000_000
_WARN_FROM = 1000


class ConstantLabelCheck:
    """Passes once every label has had two different values.

    No run is saved before that, so it has passed for any run that is resumed after a step.
    """

    _features: Features

    def __init__(self) -> None:
        self.has_passed = False
        self._seen: list[np.ndarray] = []  # a stream's summary so far

    def require_in(self, data: Dataset) -> None:
        """Raise if a label is constant in the data. It reads only until every label has had two values."""
        features, seen = data.features, self._seen
        for window in () if self.has_passed else data.windows():
            seen = [_merged([*seen, _summary_of(features, Batch.from_arrow(features, data.encode(window)))])]
            if _varies(seen[0]).all():
                self.has_passed = True
                return
        if seen and not self.has_passed:
            raise InputError(f"{data.name}: {_problem(features, seen[0])}")

    def observe(self, batch: Batch | None, features: Features, workers: WorkerGroup) -> None:
        """Add a stream's next batch. Every worker calls this."""
        if self.has_passed:
            return
        own = _summary_of(features, batch)
        before = self._examples
        parts = np.reshape(workers.gather_numbers(own.ravel().tolist()), (-1, *own.shape))
        self._features, self._seen = features, [_merged([*self._seen, *parts])]
        self.has_passed = bool(_varies(self._seen[0]).all())
        if self._examples >= STREAM_PATIENCE:
            self.check()
        elif before < _WARN_FROM <= self._examples and not self.has_passed:
            logger.warning("Nothing is saved or published yet: %s.", _problem(self._features, self._seen[0]))

    def check(self) -> None:
        if self._examples and not self.has_passed:
            raise InputError(f"nothing is saved: {_problem(self._features, self._seen[0])}")

    @property
    def _examples(self) -> int:
        return int(self._seen[0][0, 0]) if self._seen else 0


def _summary_of(features: Features, batch: Batch | None) -> np.ndarray:
    if features.sides:  # every other item is a negative, so one positive makes two values
        summary = _summary(
            np.empty((0, 1)) if batch is None else Tasks(features).are_positive(batch)[:, None] * 1.0
        )
        summary[2] = 0
        return summary
    if batch is None or batch.labels is None:
        return _summary(np.empty((0, len(features.labels))))
    return _summary(batch.labels.numpy(), None if batch.weights is None else batch.weights.numpy())


def _summary(targets: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """[4, labels]: the examples, those that count for the label, and their least and greatest target."""
    counts = ~np.isnan(targets) if weights is None else ~np.isnan(targets) & (weights > 0)[:, None]
    least, most = targets.min(0, where=counts, initial=np.inf), targets.max(0, where=counts, initial=-np.inf)
    return np.stack([np.full(len(least), len(targets)), counts.sum(axis=0), least, most])


def _merged(summaries: Sequence[np.ndarray]) -> np.ndarray:
    parts = np.stack(summaries)
    return np.vstack([parts[:, :2].sum(axis=0), parts[:, 2].min(axis=0), parts[:, 3].max(axis=0)])


def _varies(summary: np.ndarray) -> np.ndarray:
    return summary[2] < summary[3]


def _problem(features: Features, summary: np.ndarray) -> str:
    if sides := features.sides:
        also = f" and the label {sides.positives!r} at 1" if sides.positives else ""
        return f"none of the {summary[0, 0]:,.0f} training examples has a value of {sides.item!r}{also}"
    place = int(_varies(summary).argmin())
    label, (examples, counted, value, _) = features.label_specs[place], summary[:, place]
    if not counted:
        where = f" where {label.given!r} is 1" if label.given else ""
        return (
            f"none of the {examples:,.0f} training examples has the label {label.name!r}{where}, "
            "and a weight above 0"
        )
    shown = label.decode(np.array([value], np.float32))[0].as_py()
    those = f"{counted:,.0f} training examples{' that have it' if counted < examples else ''}"
    return (
        f"the label {label.name!r} is {shown!r} in all {those}, so the model would learn a constant. "
        f"It needs examples of {'both 0 and 1' if label.is_binary else 'two values at least'}"
    )
