"""What the guard measures of each label and of the features, as sums that add up over steps and workers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from monolith_torch.features.bags import PackedBags
from monolith_torch.features.batch import Batch
from monolith_torch.kernels.dense import watching
from monolith_torch.kernels.dense.watching import BINNED, BINS, LOSS, POSITIVES, PREDICTED, RECORDS, WEIGHT
from monolith_torch.tasks import Tasks
from monolith_torch.tasks.kinds import Binary
from monolith_torch.tasks.task import Task

_LEAST_RECORDS, _LEAST_RARE, _MOST_RECORDS = 512, 32, 1 << 20  # of one reading
_MOST_HAVE_IT = 0.5


class Scores(NamedTuple):
    """The rows of several steps. `steps` has the index of each row's step."""

    steps: np.ndarray
    outputs: torch.Tensor
    labels: torch.Tensor
    weights: torch.Tensor

    @classmethod
    def of(cls, tasks: Tasks, steps: Sequence[tuple[Batch | None, torch.Tensor | None]]) -> "Scores | None":
        parts = []
        for place, (batch, outputs) in enumerate(steps):
            if batch is None or outputs is None:
                continue
            if tasks.features.sides:  # an output is a loss, or NaN for a row that is no positive
                parts.append(
                    (place, outputs.nan_to_num(), (~outputs.isnan()).float(), tasks.example_weights(batch))
                )
                continue
            parts.append((place, outputs, batch.labels, tasks.example_weights(batch)))  # type: ignore[arg-type]
            if (earlier := batch.replaced()) is not None:
                parts.append((place, outputs, earlier.labels, -tasks.example_weights(earlier)))  # type: ignore[arg-type]
        if not parts:
            return None
        places, *columns = zip(*parts, strict=True)
        rows = np.repeat(places, [each.shape[0] for each in columns[0]])
        outputs, labels, weights = map(torch.cat, columns)
        return cls(rows, outputs, labels.to(outputs.device), weights.cpu())


class Instrument(ABC):
    """Turns sums into metrics.

    A metric is abnormal if it moves by more than its tolerance in its direction: 1 for up, -1 for down, or 0
    for either.
    """

    width: int
    names: Sequence[str]
    directions: Sequence[float]

    @abstractmethod
    def reading_size(self, past: np.ndarray) -> float:
        """How many records one reading needs for reliable metrics, given the sums of the recent past."""

    @abstractmethod
    def figures(self, sums: np.ndarray, past: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row of sums, the metrics and their standard errors."""

    @abstractmethod
    def tolerances(self, usual: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def in_words(self, figure: int, value: float, usual: float) -> str: ...


class LabelInstrument(Instrument):
    """For any task: the logarithms of the fraction of nonzero targets and of the loss."""

    width = BINNED
    names: Sequence[str] = ("rate", "loss")
    directions: Sequence[float] = (0, 1)
    of_the_fit: Sequence[int] = (1,)  # the metrics that overfitting to old rows can worsen on new ones

    def __init__(self, task: Task, columns: slice, place: int, is_retrieval: bool) -> None:
        self.task, self._columns, self._place, self._is_retrieval = task, columns, place, is_retrieval

    @torch.no_grad()
    def add(self, scores: Scores, sums: np.ndarray) -> None:
        steps, outputs, targets, weights = scores
        outputs, targets = outputs[:, self._columns], targets[:, self._place]
        if self.task.label.optional or self.task.label.given:
            if not len(has := np.flatnonzero(~np.isnan(targets.numpy(force=True)))):
                return
            steps, outputs, targets, weights = steps[has], outputs[has], targets[has], weights[has]
        losses = outputs[:, 0] if self._is_retrieval else self.task.loss(outputs, targets)
        columns = weights, targets, outputs[:, 0], self._predictions(outputs), losses
        watching.add_scores(
            steps,
            *(each.float().reshape(len(steps)).contiguous().numpy(force=True) for each in columns),
            sums,
        )

    def reading_size(self, past: np.ndarray) -> float:
        return min(max(_LEAST_RECORDS, _LEAST_RARE / self._rarity(past)), _MOST_RECORDS)

    def figures(self, sums: np.ndarray, past: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        noise = (sums[:, RECORDS] * self._rarity(past)) ** -0.5
        return np.log(np.column_stack([_share(sums, POSITIVES), self.losses(sums)])), np.outer(noise, [1, 1])

    def tolerances(self, usual: np.ndarray) -> np.ndarray:
        return np.log([2, 1.5])

    def in_words(self, figure: int, value: float, usual: float) -> str:
        what = ("the fraction of {} that is not 0", "the loss of {}")[figure].format(repr(self.task.name))
        return f"{what} went from {math.exp(usual):.3g} to {math.exp(value):.3g}"

    def losses(self, sums: np.ndarray) -> np.ndarray:
        weights = sums[:, POSITIVES if self._is_retrieval else WEIGHT]
        return np.where(weights > 0, (sums[:, LOSS] / weights).clip(1e-12), np.nan)

    def aucs(self, sums: np.ndarray) -> np.ndarray:
        return np.full(len(sums), np.nan)

    def shown(self, sums: np.ndarray) -> dict[str, float]:
        """The metrics as they are reported to users."""
        return {"loss": self.losses(sums[None])[0]}

    def _predictions(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs[:, 0]

    def _rarity(self, past: np.ndarray) -> float:
        return (past[watching.POSITIVE_RECORDS] + 1) / (past[RECORDS] + 2)


class BinaryInstrument(LabelInstrument):
    """The rate and the calibration are in log-odds, and the loss is relative to the base rate's."""

    width, names, directions = BINNED + 2 * BINS, ("rate", "auc", "loss", "calibration"), (0, -1, 1, 0)
    of_the_fit = (2, 3)

    def figures(self, sums: np.ndarray, past: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rate, usual = _share(sums, POSITIVES), _share((past + sums.sum(axis=0))[None], POSITIVES)
        constant = -rate * np.log(usual) - (1 - rate) * np.log1p(-usual)
        odds, predicted = _log_odds(rate), _log_odds(_share(sums, PREDICTED))
        values = np.column_stack([odds, self.aucs(sums), self.losses(sums) / constant, predicted - odds])
        rarity = self._rarity(past)
        return values, np.outer((sums[:, RECORDS] * rarity * (1 - rarity)) ** -0.5, [1, 0.25, 0.3, 1])

    def tolerances(self, usual: np.ndarray) -> np.ndarray:
        return np.array([math.log(2), max((usual[1] - 0.5) / 2, 0.05), 0.25, math.log(2)])

    def in_words(self, figure: int, value: float, usual: float) -> str:
        what = ("rate", "AUC", "loss against the base rate", "ratio of predicted to observed odds")[figure]
        shown = ((lambda odds: 1 / (1 + math.exp(-odds))), float, float, math.exp)[figure]
        return f"the {what} of {self.task.name!r} went from {shown(usual):.3g} to {shown(value):.3g}"

    def aucs(self, sums: np.ndarray) -> np.ndarray:
        negatives, positives = sums[:, BINNED : BINNED + BINS], sums[:, BINNED + BINS :]
        below = negatives.cumsum(axis=1)
        pairs = below[:, -1] * positives.sum(axis=1)
        return np.where(
            pairs > 0, (((below - negatives / 2) * positives).sum(axis=1) / pairs).clip(0, 1), np.nan
        )

    def shown(self, sums: np.ndarray) -> dict[str, float]:
        rate, calibration = sums[POSITIVES] / sums[WEIGHT], sums[PREDICTED] / sums[POSITIVES]
        return {
            "auc": self.aucs(sums[None])[0],
            **super().shown(sums),
            "calibration": calibration,
            "rate": rate,
        }

    def _predictions(self, outputs: torch.Tensor) -> torch.Tensor:
        return self.task.predict(outputs)

    def _rarity(self, past: np.ndarray) -> float:
        return min(share := super()._rarity(past), 1 - share)


class PresenceInstrument(Instrument):
    """The fraction of examples that have each feature and label. Only those above half are watched.

    A missing numeric value is 0, which is also a valid flag or hour. So a numeric feature is watched only if
    it varies from row to row.
    """

    def __init__(self, tasks: Tasks) -> None:
        features = tasks.features
        self._ids, self._numbers = features.id_names, len(features.numbers)
        self._columns = np.array([place.start for place in features.number_places.values()], np.int64)
        self.names = (*self._ids, *features.number_names, *features.labels, *features.number_names)
        self.width, self.directions = 1 + len(self.names), [-1] * len(self.names)

    def add(self, batch: Batch, sums: np.ndarray) -> None:
        ids = batch.ids
        if not (isinstance(ids, PackedBags) and ids.names == self._ids):
            ids = PackedBags.of({name: batch.ragged(name) for name in self._ids})
        labels = np.empty((0, 0), np.float32) if batch.labels is None else batch.labels.numpy(force=True)
        watching.count_present(ids.offsets, batch.numbers.numpy(force=True), self._columns, labels, sums)

    def reading_size(self, past: np.ndarray) -> float:
        return _LEAST_RECORDS

    def figures(self, sums: np.ndarray, past: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shares = sums[:, 1:] / sums[:, :1]
        return shares, np.full_like(shares, 0.04)

    def tolerances(self, usual: np.ndarray) -> np.ndarray:
        had, first, varying = usual.copy(), len(self._ids), len(usual) - self._numbers
        had[first : first + self._numbers], had[varying:] = usual[varying:], 0
        return np.where(had > _MOST_HAVE_IT, 0.25, 1.0)

    def in_words(self, figure: int, value: float, usual: float) -> str:
        return f"the fraction of examples with {self.names[figure]!r} went from {usual:.0%} to {value:.0%}"

    def missing(self, sums: np.ndarray) -> dict[str, float]:
        names = self.names[: len(self.names) - self._numbers]
        return dict(zip(names, (1 - sums[1:] / sums[0]).tolist(), strict=False))


def label_instruments(tasks: Tasks) -> list[LabelInstrument]:
    return [
        (BinaryInstrument if type(task).predict is Binary.predict else LabelInstrument)(
            task, columns, place, bool(tasks.features.sides)
        )
        for place, (task, columns) in enumerate(zip(tasks, tasks.columns, strict=True))
    ]


def _share(sums: np.ndarray, column: int) -> np.ndarray:
    """A column's weighted mean, clipped so that it is never exactly 0 or 1."""
    edge = 0.5 / sums[:, RECORDS].clip(2)
    return np.where(sums[:, WEIGHT] > 0, (sums[:, column] / sums[:, WEIGHT]).clip(edge, 1 - edge), 1 - edge)


def _log_odds(shares: np.ndarray) -> np.ndarray:
    return np.log(shares / (1 - shares))
