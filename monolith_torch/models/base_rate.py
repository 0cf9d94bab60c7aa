"""Keeping a model's mean prediction at the rate of each label."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from monolith_torch.features.batch import Batch
from monolith_torch.tasks import Tasks

_FEW, _ENOUGH = 30, 10_000  # examples of the rarer class, which give its rate within about 20% and 1%
_RECENT = 1024  # examples: more would lag behind the optimizer, and fewer be too small a sample
_MOST_CORRECTION = 0.3  # more than that is no optimizer's noise, but unusual input
_FIRST_EVIDENCE, _MOST_EVIDENCE = 5.0, 15.0  # in nats


class BaseRate(nn.Module):
    """An offset for each logit. It has two parts.

    The start makes a young model predict as many positives as it has seen, which an optimizer would need
    thousands of steps for. It follows the model's errors, so it also cancels what random first weights add.

    The correction takes the recent mean prediction to the long-run rate, since an optimizer chases the luck
    of its last few dozen positives. It counts only as far as it has been predicting better, so a rate that
    really moves turns it off. The loss never sees it.
    """

    offset: torch.Tensor

    def __init__(self, tasks: Tasks) -> None:
        super().__init__()
        self.tasks, labels = tasks, tasks.width
        self.register_buffer("offset", torch.zeros(labels))
        # No buffer, since it must stay exact under any device and precision.
        self._state = first_state(np.full((2, labels), 0.5))
        self._is_held = False

    def forward(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        """[batch, labels]. In training it first learns from the batch, as batch normalization does."""
        logits = logits + self.offset.to(logits.dtype)
        if self.training and torch.is_grad_enabled() and batch.labels is not None:
            return self._learn_from(logits, batch)
        return logits

    def added_to(self, returned: Any, batch: Any) -> Any:
        """For what a `forward` returned, a tensor or named outputs. Anything else is left as it is."""

        def fits(outputs: Any, width: int) -> bool:
            shape = (len(batch), width)
            return isinstance(outputs, torch.Tensor) and shape in (outputs.shape, (*outputs.shape, 1))

        if fits(returned, self.tasks.width):
            return self(returned.reshape(len(batch), self.tasks.width), batch).reshape(returned.shape)
        if isinstance(returned, Mapping) and all(fits(returned.get(t.name), t.width) for t in self.tasks):
            whole = torch.column_stack([returned[name] for name in self.tasks.names])
            parts = self.tasks.split(self(whole, batch))
            return {**returned, **{name: part.reshape(returned[name].shape) for name, part in parts.items()}}
        return returned

    def totals(self, logits: torch.Tensor | None, batch: Batch | None) -> torch.Tensor:
        """What `learn` takes, to be summed over the workers: a step's classes, as seen and as predicted."""
        totals = np.zeros((5, self._state.shape[1]))
        if (
            logits is not None
            and batch is not None
            and batch.labels is not None
            and all(t.label.is_binary for t in self.tasks)
        ):
            uncorrected = logits.detach().cpu().double() - torch.from_numpy(self._state[-1])
            seen, predicted = batch.labels.nan_to_num().numpy(force=True), uncorrected.sigmoid().numpy()
            weights = self.tasks.example_weights(batch).numpy(force=True)
            totals[:4], totals[4] = weights @ np.stack([1 - seen, seen, 1 - predicted, predicted]), len(batch)
        return torch.from_numpy(totals)

    def learn(self, totals: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns how far the offset has moved, and what to add to this step's logits for the loss."""
        seen, predicted, examples = np.split(totals.numpy(), [2, 4])
        counts, recent, (evidence,), (correction,) = np.split(self._state, [2, 4, 5])
        if not examples.any() or not np.isfinite(predicted).all():
            return torch.zeros(len(correction)), torch.zeros(len(correction))

        recent = recent * np.exp(-examples / _RECENT) + predicted
        gap, mean = _gap(counts, recent), predicted[1] / predicted.sum(axis=0)
        # How much likelier this step's labels are with the correction than without.
        gain, rarer = seen[1] * gap - seen.sum(axis=0) * np.log1p(mean * np.expm1(gap)), counts.min(axis=0)
        evidence = (evidence + gain * (rarer > _FEW)).clip(-_MOST_EVIDENCE, _MOST_EVIDENCE)

        start = (_log_odds(counts + seen) - _log_odds(counts + predicted)) * (rarer < _ENOUGH)
        counts = counts + seen
        counts *= np.minimum(1, 2 * _ENOUGH / counts.min(axis=0))
        shifted = recent * [np.ones_like(start), np.exp(start)]
        recent = shifted * recent.sum(axis=0) / shifted.sum(axis=0)
        new_correction = _gap(counts, recent) / (1 + np.exp(-evidence))

        self._state = np.vstack([counts, recent, evidence, new_correction])
        for_loss = torch.from_numpy(start - correction).float()
        moved = for_loss + torch.from_numpy(new_correction).float()
        self.offset += moved.to(self.offset)
        return moved, for_loss

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self._state, device="cpu")

    def set_extra_state(self, state: torch.Tensor) -> None:
        self._state = state.cpu().double().numpy().copy()

    @torch._disable_dynamo
    def _learn_from(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return logits if self._is_held else logits + self.learn(self.totals(logits, batch))[1].to(logits)


def first_state(counts: np.ndarray, evidence: float = _FIRST_EVIDENCE) -> np.ndarray:
    """[6, labels]: negatives and positives, the same as recently predicted, the evidence, the correction."""
    return np.vstack([counts, counts / counts.sum(axis=0), np.full_like(counts[0], evidence), 0 * counts[0]])


def trained_state(labels: int, counts: np.ndarray | None = None) -> torch.Tensor:
    """For a model that was trained without this, and whose predictions are to stay as they are."""
    counts = np.full((2, labels), float(_ENOUGH)) if counts is None else counts
    return torch.from_numpy(first_state(counts, -_MOST_EVIDENCE))


def _log_odds(classes: np.ndarray) -> np.ndarray:
    return np.log((classes[1] + 1e-30) / (classes[0] + 1e-30))


def _gap(counts: np.ndarray, recent: np.ndarray) -> np.ndarray:
    return (_log_odds(counts) - _log_odds(recent)).clip(-_MOST_CORRECTION, _MOST_CORRECTION)


@contextmanager
def held(base_rates: Sequence[BaseRate]) -> Iterator[None]:
    """Within this they learn only when told to."""
    for each in base_rates:
        each._is_held = True
    try:
        yield
    finally:
        for each in base_rates:
            each._is_held = False
