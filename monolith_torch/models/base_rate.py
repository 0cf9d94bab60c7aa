"""Keeps a model's predictions at each label's base rate, and in its units."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from monolith_torch.features.batch import Batch
from monolith_torch.nn.eager import eager
from monolith_torch.tasks import Tasks
from monolith_torch.tasks.baselines import STATE_ROWS, Baseline, trained_rates


class _Part(NamedTuple):
    baseline: Baseline
    labels: slice | list[int]
    columns: slice | list[int]


class Move(NamedTuple):
    """How one step has changed a `BaseRate`. Each field has an element for each output."""

    offset: torch.Tensor  # before the step
    scale: torch.Tensor  # that this step's outputs were in
    moved: torch.Tensor
    for_loss: torch.Tensor  # the part of `moved` that the loss is to see
    growth: torch.Tensor | None  # of the scale, if there is one

    def applied(self, outputs: torch.Tensor) -> torch.Tensor:
        """The step's outputs as the loss is to see them."""
        if self.growth is not None:
            outputs = outputs + (outputs - self.offset.to(outputs)) * (self.growth.to(outputs) - 1)
        return outputs + self.for_loss.to(outputs)


class BaseRate(nn.Module):
    """An offset for each output, and for a regression also a scale. Each task's `Baseline` learns them."""

    offset: torch.Tensor
    scale: torch.Tensor

    def __init__(self, tasks: Tasks) -> None:
        super().__init__()
        self.tasks, self._parts = tasks, _parts(tasks)
        self.is_scaled = any(part.baseline.is_scaled for part in self._parts)
        self.register_buffer("offset", torch.zeros(tasks.width))
        self.register_buffer("scale", torch.ones(tasks.width), persistent=False)
        # The state is no buffer, since it must stay exact under any device and precision.
        self._weights = np.zeros((2, tasks.width))  # examples, and the sum of the user's weights
        self._is_held, self._is_trained = False, torch.zeros(tasks.width, dtype=torch.bool)
        self.leave_to_the_loss(())

    def leave_to_the_loss(self, labels: Collection[str]) -> None:
        """Marks labels that have a custom loss, whose best prediction need not be the mean."""
        follows = np.array([task.fits_mean and task.name not in labels for task in self.tasks])
        for baseline, places, _ in self._parts:
            baseline.follows[:] = follows[places]

    def take_as_trained(self, outputs: torch.Tensor) -> None:
        """Marks, by a mask, the outputs that a plain module has already learned."""
        self._is_trained = outputs
        for baseline, _, columns in self._parts:
            baseline.is_trained = outputs.numpy()[columns]

    def forward(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        """[batch, width]. In training it first learns from the batch, as batch normalization does."""
        if self.is_scaled:
            logits = torch.addcmul(self.offset, logits, self.scale)
        else:
            logits = logits + self.offset.to(logits.dtype)
        if self.training and torch.is_grad_enabled() and batch.labels is not None:
            return self._learn_from(logits, batch)
        return logits

    def added_to(self, returned: Any, batch: Batch) -> Any:
        """Applies this to what `forward` returned, if that is a tensor or named outputs."""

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
        """Returns the sums that `learn` takes, to be added up over the workers first."""
        totals = np.zeros((6, self.tasks.width))
        if logits is not None and batch is not None and batch.labels is not None:
            outputs, labels = logits.detach().cpu().double().numpy(), batch.labels.numpy(force=True)
            has = ~np.isnan(labels)
            weights = has * self.tasks.example_weights(batch).numpy(force=True)[:, None].astype(np.float64)
            targets, examples = np.where(has, labels, 0), has.sum(axis=0)
            own = examples if batch.weights is None else batch.weights.numpy(force=True) @ has
            for baseline, places, columns in self._parts:
                totals[:4, columns] = baseline.totals(
                    outputs[:, columns], targets[:, places], weights[:, places]
                )
                totals[4:, columns] = examples[places], own[places]
            if (earlier := batch.replaced()) is not None:
                totals[:4] -= self.totals(logits, earlier)[:4].numpy()
        return torch.from_numpy(totals)

    def learn(self, totals: torch.Tensor) -> Move:
        sums, shifts = totals.numpy(), np.zeros((2, self.tasks.width))
        # A column without examples divides by 0, and is then put back as it was.
        with np.errstate(all="ignore"):
            counted = (sums[5] > 0) & np.isfinite(sums).all(axis=0)
            self._weights += np.where(counted, sums[4:], 0)
            # Baselines count in examples, whatever the unit of the user's weights.
            in_examples = sums[:4] * (self._weights[0] / self._weights[1])
            for baseline, _, columns in self._parts:
                before = baseline.state
                shifts[:, columns] = baseline.learn(in_examples[:, columns], sums[4, columns])
                counted[columns] &= np.isfinite(baseline.state).all(axis=0)
                baseline.state = np.where(counted[columns], baseline.state, before)
        moved, for_loss = torch.from_numpy(np.where(counted, shifts, 0)).float()
        offset, scale = self.offset, self.scale
        if self.is_scaled:
            # New tensors, since this step's graph holds the old scale.
            self.offset, self.scale = offset + moved.to(offset), self._scales().to(scale)
            scale = torch.where(self._is_trained.to(scale.device), self.scale, scale)
            return Move(offset, scale, moved, for_loss, self.scale / scale)
        self.offset += moved.to(offset)
        return Move(offset, scale, moved, for_loss, None)

    def units(self) -> dict[str, tuple[float, float]]:
        """The center and the scale of each label that has a scale."""
        return {
            str(name): (float(center), float(scale))
            for baseline, places, _ in self._parts
            if baseline.is_scaled
            for name, center, scale in zip(
                np.array(self.tasks.names)[places], baseline.center, baseline.scale, strict=True
            )
        }

    def errors(self, logits: torch.Tensor, batch: Batch) -> np.ndarray:
        """`Baseline.errors`, for every label of every example that has it. NaN is an output gone wrong."""
        assert batch.labels is not None
        outputs, labels = logits.numpy(force=True), batch.labels.numpy(force=True)
        if not np.isfinite(outputs).all():
            return np.full(1, np.nan)
        errors = np.empty_like(labels)
        for baseline, places, columns in self._parts:
            errors[:, places] = baseline.errors(outputs[:, columns], labels[:, places])
        return errors[~np.isnan(labels)]

    def get_extra_state(self) -> torch.Tensor:
        state = np.empty((STATE_ROWS, self.tasks.width))
        for baseline, _, columns in self._parts:
            state[:, columns] = baseline.state
        return torch.from_numpy(np.vstack([state, self._weights]) if self.tasks.features.weight else state)

    def set_extra_state(self, state: torch.Tensor) -> None:
        if state.shape[1] != self.tasks.width:
            return  # the offset's size is reported
        rows = state.cpu().double().numpy()
        for baseline, _, columns in self._parts:
            baseline.state = rows[:STATE_ROWS, columns].copy()
        self._weights = rows[STATE_ROWS:].copy() if len(rows) > STATE_ROWS else 0 * self._weights
        self.scale = self._scales().to(self.scale)

    def _scales(self) -> torch.Tensor:
        scales = np.empty(self.tasks.width)
        for baseline, _, columns in self._parts:
            scales[columns] = baseline.scale
        return torch.from_numpy(scales)

    @eager
    def _learn_from(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return logits if self._is_held else self.learn(self.totals(logits, batch)).applied(logits)


def _parts(tasks: Tasks) -> list[_Part]:
    """Tasks share a baseline where they can, so that ten labels cost a step what one does."""
    shared: dict[tuple[type[Baseline], int | None], list[int]] = {}
    for place, task in enumerate(tasks):
        shared.setdefault((task.baseline, None if task.baseline.is_columnwise else place), []).append(place)
    parts = []
    for (kind, _), places in shared.items():
        columns = [column for place in places for column in range(tasks.width)[tasks.columns[place]]]
        parts.append(_Part(kind(len(columns)), _as_index(places), _as_index(columns)))
    return parts


def _as_index(places: list[int]) -> slice | list[int]:
    """A slice copies nothing."""
    return slice(places[0], places[-1] + 1) if places[-1] - places[0] < len(places) else places


def trained_state(labels: int, counts: np.ndarray | None = None) -> torch.Tensor:
    """For a model of format 1, whose labels are all binary."""
    return torch.from_numpy(trained_rates(labels, counts))


@contextmanager
def held(base_rates: Sequence[BaseRate]) -> Iterator[None]:
    """Stops the base rates from learning in `forward`. They then learn only by calls of `learn`."""
    for each in base_rates:
        each._is_held = True
    try:
        yield
    finally:
        for each in base_rates:
            each._is_held = False
