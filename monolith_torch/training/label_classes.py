"""A model that has met one value of a label has learned a constant. It is refused before it is saved."""

import logging
from collections.abc import Sequence

import numpy as np

from monolith_torch.data.dataset import Dataset
from monolith_torch.errors import InputError
from monolith_torch.features import Features, Label
from monolith_torch.features.batch import Batch
from monolith_torch.features.pipeline import WEIGHT
from monolith_torch.training.workers import WorkerGroup

logger = logging.getLogger(__name__)

# A label with one positive in 100,000 fails this on one stream in 22,000.
STREAM_PATIENCE = 1_000_000
_WARN_FROM = 1000


class LabelClasses:
    """No run is saved until `are_complete`, so one that is resumed after a step has had two of each."""

    def __init__(self) -> None:
        self.are_complete = False
        self._labels: Sequence[Label] = ()
        self._seen: list[np.ndarray] = []  # a stream's summary so far

    def require_in(self, data: Dataset) -> None:
        """Read only until every label has had two values."""
        features, seen = data.features, self._seen
        for window in () if self.are_complete else data.windows():
            examples = data.encode(window)
            targets = np.stack([examples[label].to_numpy() for label in features.labels], axis=1)
            seen = [
                _merged([*seen, _summary(targets, examples[WEIGHT].to_numpy() if features.weight else None)])
            ]
            if _varies(seen[0]).all():
                self.are_complete = True
                return
        if seen and not self.are_complete:
            raise InputError(f"{data.name}: {_complaint(features.label_specs, seen[0])}")

    def witness(self, batch: Batch | None, features: Features, workers: WorkerGroup) -> None:
        """A stream's next step. Every worker calls this."""
        if self.are_complete:
            return
        if batch is None or batch.labels is None:
            own = _summary(np.empty((0, len(features.labels))), None)
        else:
            own = _summary(batch.labels.numpy(), None if batch.weights is None else batch.weights.numpy())
        before, parts = (
            self._examples,
            np.reshape(workers.gather_numbers(own.ravel().tolist()), (-1, *own.shape)),
        )
        self._labels, self._seen = features.label_specs, [_merged([*self._seen, *parts])]
        self.are_complete = bool(_varies(self._seen[0]).all())
        if self._examples >= STREAM_PATIENCE:
            self.check()
        elif before < _WARN_FROM <= self._examples and not self.are_complete:
            logger.warning("Nothing is saved or published yet: %s.", _complaint(self._labels, self._seen[0]))

    def check(self) -> None:
        if self._examples and not self.are_complete:
            raise InputError(f"nothing is saved: {_complaint(self._labels, self._seen[0])}")

    @property
    def _examples(self) -> int:
        return int(self._seen[0][0, 0]) if self._seen else 0


def _summary(targets: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """[4, labels]: the examples, those that count for the label, and their least and greatest target."""
    counts = ~np.isnan(targets) if weights is None else ~np.isnan(targets) & (weights > 0)[:, None]
    least, most = targets.min(0, where=counts, initial=np.inf), targets.max(0, where=counts, initial=-np.inf)
    return np.stack([np.full(len(least), len(targets)), counts.sum(axis=0), least, most])


def _merged(summaries: Sequence[np.ndarray]) -> np.ndarray:
    parts = np.stack(summaries)
    return np.vstack([parts[:, :2].sum(axis=0), parts[:, 2].min(axis=0), parts[:, 3].max(axis=0)])


def _varies(summary: np.ndarray) -> np.ndarray:
    return summary[2] < summary[3]


def _complaint(labels: Sequence[Label], summary: np.ndarray) -> str:
    place = int(_varies(summary).argmin())
    label, (examples, counted, value, _) = labels[place], summary[:, place]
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
