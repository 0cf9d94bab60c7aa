"""AUC and log loss over any number of examples, in bounded memory."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

Metrics = dict[str, dict[str, float | None]]  # by label, then by name

_FOLD_AT = 1 << 20
# Logits that agree in their first 15 bits of mantissa tie, which bounds the distinct values.
_COARSE = np.uint32(0xFFFFFF00)


class Scores:
    """For each label, the weight of positives and of negatives at each logit."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels, self.examples = labels, 0
        self._pending: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._pending_examples = 0
        self._tallies = [np.empty((3, 0)) for _ in labels]
        self._losses = np.zeros(len(labels))

    def add(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        """Float32 [examples, labels], the same of 0 and 1, and [examples]."""
        self._pending.append((logits, labels, weights))
        self.examples += len(logits)
        self._pending_examples += len(logits)
        if self._pending_examples >= _FOLD_AT or len(self._pending) >= 4096:
            self._fold()

    @classmethod
    def merged(cls, parts: Sequence["Scores"]) -> "Scores":
        whole = cls(parts[0].labels)
        for part in parts:
            part._fold()
            whole.examples += part.examples
            whole._losses += part._losses
            whole._tallies = [_tally(*pair) for pair in zip(whole._tallies, part._tallies, strict=True)]
        return whole

    def metrics(self) -> Metrics:
        """A figure that does not exist, such as the AUC of one class, is None."""
        self._fold()
        return {
            label: {"auc": _auc(*tally[1:]), "logloss": float(loss / tally[1:].sum()) if tally.size else None}
            for label, tally, loss in zip(self.labels, self._tallies, self._losses, strict=True)
        }

    def _fold(self) -> None:
        if not self._pending:
            return
        logits, labels, weights = (np.concatenate(parts) for parts in zip(*self._pending, strict=True))
        self._pending, self._pending_examples = [], 0
        weights = weights.astype(np.float64)
        self._losses += (weights[:, None] * np.logaddexp(0, np.where(labels, -logits, logits))).sum(axis=0)
        coarse = (logits.view(np.uint32) & _COARSE).view(np.float32)
        for place, tally in enumerate(self._tallies):
            positives = weights * labels[:, place]
            self._tallies[place] = _tally(tally, np.stack([coarse[:, place], positives, weights - positives]))


def _tally(*parts: np.ndarray) -> np.ndarray:
    logits, positives, negatives = np.concatenate(parts, axis=1)
    distinct, places = np.unique(logits, return_inverse=True)
    return np.stack([distinct, np.bincount(places, positives), np.bincount(places, negatives)])


def _auc(positives: np.ndarray, negatives: np.ndarray) -> float | None:
    pairs = positives.sum() * negatives.sum()
    return float((positives * (negatives.cumsum() - negatives / 2)).sum() / pairs) if pairs else None


def mean_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def nested_if_several(by_label: Mapping[str, Any]) -> dict[str, Any]:
    """The form that users see: with one label, its name is left out."""
    return dict(by_label if len(by_label) > 1 else next(iter(by_label.values())))


def in_words(figures: Mapping[str, Any], prefix: str = "") -> str:
    """Such as `click auc 0.7512, click logloss 0.4410`."""

    def one(name: str, value: Any) -> str:
        if isinstance(value, Mapping):
            return in_words(value, f"{name} ")
        shown = "undefined" if value is None else format(value, "," if isinstance(value, int) else ".4f")
        return f"{prefix}{name} {shown}"

    return ", ".join(one(*item) for item in figures.items())


def flattened(figures: Metrics, prefix: str = "") -> dict[str, float]:
    """The figures that exist, by names such as `auc` or, with several labels, `auc_click`."""
    return {
        prefix + (f"{name}_{label}" if len(figures) > 1 else name): value
        for label, by_name in figures.items()
        for name, value in by_name.items()
        if value is not None
    }
