"""The total loss that a training step minimizes."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import torch
from torch import nn

from monolith_torch.errors import InputError
from monolith_torch.features.batch import Batch
from monolith_torch.nn.sampling import are_counted
from monolith_torch.tasks.task import Task
from monolith_torch.tasks.task_list import Tasks

Loss = Callable[..., torch.Tensor]
Losses = Loss | Mapping[str, Loss] | None

# A regression's loss is scaled so that this many errors of one standard deviation add up to 1. Its gradients
# are then about as large as those of a binary label.
_MISSES = 8


class Objective:
    """Each task's loss on the rows that have its label, weighted, and summed over rows and tasks."""

    def __init__(self, tasks: Tasks, losses: Losses = None, device: torch.device | str = "cpu") -> None:
        given = dict(losses) if isinstance(losses, Mapping) else dict.fromkeys(tasks.names, losses)
        if unknown := [name for name in given if name not in tasks.names]:
            raise InputError(f"loss names {unknown[0]!r}, and the labels are {', '.join(tasks.names)}")
        self.tasks, self._widths = tasks, [task.width for task in tasks]
        self.own = {name: _by_example(loss, device) for name, loss in given.items() if loss is not None}
        # With several labels, an example that is negative for one may have been kept for another.
        self._is_alone = len(tasks) == 1 and not self.own and not tasks[0].label.optional

    def __call__(
        self, outputs: torch.Tensor, batch: Batch, units: Mapping[str, tuple[float, float]] | None = None
    ) -> torch.Tensor:
        """`units` has the center and the scale of each label that has units of its own."""
        total = self._total(outputs, batch, units)
        return (
            total if (earlier := batch.replaced()) is None else total - self._total(outputs, earlier, units)
        )

    def _total(
        self, outputs: torch.Tensor, batch: Batch, units: Mapping[str, tuple[float, float]] | None
    ) -> torch.Tensor:
        assert batch.labels is not None
        sampled, is_sampled = None, batch.is_sampled
        if self._is_alone and is_sampled and batch.negative_rates is not None:
            sampled = self.tasks[0].after_sampling(outputs, batch.negative_rates)
        weights = self.tasks.example_weights(batch) if is_sampled and sampled is None else batch.weights
        if batch.revisions is not None:
            weights = are_counted(batch, self.tasks.features.label_specs) * (
                1.0 if weights is None else weights
            )
        outputs = outputs if sampled is None else sampled
        parts = outputs.split(self._widths, dim=1) if len(self.tasks) > 1 else [outputs]
        totals = []
        for task, own, targets in zip(self.tasks, parts, batch.labels.unbind(dim=1), strict=True):
            own_weights, factor = weights, task.label.weight
            if task.label.optional or task.label.given:
                has = (~targets.isnan()).nonzero()[:, 0]
                own, targets = own.index_select(0, has), targets[has]
                own_weights = None if weights is None else weights[has]
            if not factor or not len(targets):
                totals.append(own[:0].sum())
                continue
            if units and task.name in units:
                factor /= self._unit(task, *units[task.name], like=targets)
            losses = self._losses(task, own, targets, own_weights)
            total = losses.sum() if own_weights is None else (losses * own_weights).sum()
            totals.append(total if factor == 1 else total * factor)
        return sum(totals[1:], totals[0])

    def of_rows(
        self, outputs: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor | None
    ) -> torch.Tensor:
        """[n]: the only task's losses, before any weight."""
        return self._losses(self.tasks[0], outputs, targets, weights)

    def _losses(
        self, task: Task, outputs: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor | None
    ) -> torch.Tensor:
        loss = self.own.get(task.name)
        losses = task.loss(outputs, targets) if loss is None else loss(*task.loss_arguments(outputs, targets))
        shape = losses.shape if isinstance(losses, torch.Tensor) else None
        if shape == targets.shape:
            return losses
        if shape == (len(targets), 1):
            return losses[:, 0]
        if shape == () and (weights is None or bool((weights == weights[0]).all())):
            return losses.expand(len(targets))
        why = ", since these examples have weights, are sampled or are revised" if shape == () else ""
        found = type(losses).__name__ if shape is None else f"the shape {list(shape)}"
        raise InputError(
            f"the loss of {task.name!r} must return a value for each of {len(targets)} examples, "
            f'as reduction="none" does{why}, and returned {found}'
        )

    @torch.no_grad()
    def _unit(self, task: Task, center: float, scale: float, like: torch.Tensor) -> float:
        """What a label's loss is divided by, so that its own units do not matter."""
        if task.name not in self.own and task.fits_mean:
            return _MISSES * scale**2
        low, high = like.new_tensor([center]), like.new_tensor([center + scale])
        pairs = ((low, high), (high, low), (low, low), (high, high))
        under, over, *hits = (self._losses(task, own[:, None], target, None).item() for own, target in pairs)
        unit = _MISSES * (under + over - sum(hits)) / 2
        return unit if 0 < unit < math.inf else 1.0


def _by_example(loss: Loss, device: torch.device | str) -> Loss:
    """PyTorch's losses take the mean unless they are told not to."""
    if isinstance(loss, type) or not callable(loss):
        raise InputError(
            f"a loss is a function of outputs and targets, or a module such as nn.HuberLoss(), not {loss!r}"
        )
    if isinstance(loss, nn.Module):
        loss = loss.to(device)
    if isinstance(getattr(loss, "reduction", None), str):
        loss = copy.copy(loss)
        loss.reduction = "none"  # type: ignore[union-attr]
        return loss
    with suppress(ValueError):  # a built-in has no signature
        if "reduction" in inspect.signature(loss).parameters:
            return partial(loss, reduction="none")
    return loss
