"""Moving any model's outputs to the base rate and the scale of the labels, early in training."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from monolith_torch.checkpoint.saved_model import original
from monolith_torch.features.batch import Batch
from monolith_torch.models import Model
from monolith_torch.models.base_rate import BaseRate, Move, trained_state
from monolith_torch.nn.model_tables import rows_in
from monolith_torch.tasks import Tasks
from monolith_torch.training.workers import WorkerGroup

_TRAINED = "is_trained"


class BaseRateTracker:
    """Updates a `BaseRate` from the examples of all workers.

    A `Model` has its own `BaseRate`. For any other module the tracker finds the output bias, and adjusts the
    last layer instead.
    """

    base_rate: BaseRate

    def __init__(self, model: nn.Module, workers: WorkerGroup) -> None:
        self._workers, self._model, self._parameters = workers, original(model), list(model.parameters())
        self._is_outside = self._must_search = not isinstance(self._model, Model)
        self._biases: dict[int, list[int]] = {}  # a parameter's place, and the outputs that it is added to
        self._weights = {each.bias: each.weight for each in model.modules() if isinstance(each, nn.Linear)}
        self._stored: dict[str, torch.Tensor] | None = {}
        self._move: Move | None = None

    def set_tasks(self, tasks: Tasks, own_losses: Collection[str]) -> None:
        if isinstance(self._model, Model):
            self.base_rate = self._model.base_rate
        elif self._must_search:
            self.base_rate = BaseRate(tasks)
            self.load_state_dict(self._stored)
        self.base_rate.leave_to_the_loss(own_losses)

    def learn(self, logits: torch.Tensor | None, batch: Batch | None) -> torch.Tensor | None:
        """Update from a step's logits, and return them adjusted for the loss. Every worker calls this."""
        if self._must_search:
            self._search(logits, batch)
        moves = not self._is_outside or bool(self._biases)
        if not (moves or self.base_rate.is_scaled):
            return logits
        self._move = move = self.base_rate.learn(self._workers.sum(self.base_rate.totals(logits, batch)))
        if move.growth is None:
            for place, columns in self._biases.items():
                bias = self._parameters[place]
                bias.data.add_(move.moved[columns].view(bias.shape).to(bias))
        return move.applied(logits) if moves and logits is not None else logits

    @contextmanager
    def standardized(self) -> Iterator[None]:
        """Wrap the optimizer's step, so it updates a plain module's last layer in standardized units."""
        move, base_rate = self._move, self.base_rate
        if move is None or move.growth is None or not self._biases:
            yield
            return
        for parameter, offset, scale in self._last_layer(move.offset, move.scale):
            parameter.data.sub_(offset).div_(scale)
            if parameter.grad is not None:
                parameter.grad.mul_(scale)
        try:
            yield
        finally:
            for parameter, offset, scale in self._last_layer(base_rate.offset, base_rate.scale):
                parameter.data.mul_(scale).add_(offset)

    def state_dict(self) -> dict[str, torch.Tensor] | None:
        if not self._is_outside or self._move is None:
            return self._stored
        return {**self.base_rate.state_dict(), _TRAINED: self._is_trained}

    def load_state_dict(self, state: dict[str, torch.Tensor] | None) -> None:
        """A snapshot of format 1 has None."""
        self._stored = state
        if self._is_outside and state:
            self.base_rate.load_state_dict({key: state[key] for key in state.keys() - {_TRAINED}})
        elif self._is_outside and state is None:
            self.base_rate.set_extra_state(trained_state(self.base_rate.tasks.width))

    def _last_layer(
        self, offsets: torch.Tensor, scales: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor | float, torch.Tensor]]:
        for place, columns in self._biases.items():
            bias = self._parameters[place]
            offset, scale = (each[columns].view(bias.shape).to(bias) for each in (offsets, scales))
            yield bias, offset, scale
            if (weight := self._weights.get(bias)) is not None and weight.requires_grad:
                yield weight, 0.0, scale[:, None]

    def _search(self, logits: torch.Tensor | None, batch: Batch | None) -> None:
        found = None
        if logits is not None and batch is not None:
            found = _output_biases(logits, self._parameters), self._learned(logits.detach(), batch)
        self._biases, learned = next(filter(None, self._workers.gather(found)))
        self._is_trained, self._must_search = torch.tensor(learned), False
        self.base_rate.take_as_trained(self._is_trained)

    def _learned(self, logits: torch.Tensor, batch: Batch) -> list[bool]:
        """Which outputs were trained before this run.

        All were if the tables have rows. Without tables, a regression was if its outputs have the scale of
        its label.
        """
        assert batch.labels is not None
        tasks = self.base_rate.tasks
        if self._stored:
            return self._stored.get(_TRAINED, torch.zeros(tasks.width)).bool().tolist()
        if rows := rows_in(self._model):
            tables = [stats for each in rows for stats in each.store.stats(list(each.keys.values())).values()]
            return [any(stats["rows"] for stats in tables)] * tasks.width
        learned = torch.zeros(tasks.width, dtype=torch.bool)
        for task, columns, targets in zip(tasks, tasks.columns, batch.labels.T, strict=True):
            ratio = (logits[:, columns].double().square().mean() / targets.double().square().nanmean()).sqrt()
            learned[columns] = task.baseline.is_scaled and bool(0.03 < ratio < 3)
        return learned.tolist()


def _output_biases(logits: torch.Tensor, parameters: list[nn.Parameter]) -> dict[int, list[int]]:
    """Find the parameters that are added directly to the logits. Empty unless every output has one."""
    width = logits.shape[1]
    small = {
        place: parameter
        for place, parameter in enumerate(parameters)
        if parameter.requires_grad and 0 < parameter.numel() <= width and type(parameter) is nn.Parameter
    }
    if not small or not logits.requires_grad:
        return {}
    # Whatever flows back into an output reaches its bias as a plain sum.
    probe = torch.rand(logits.shape, generator=torch.Generator().manual_seed(0)) + torch.arange(1, width + 1)
    sums = probe.sum(dim=0)
    gradients = torch.autograd.grad(
        logits, list(small.values()), probe.to(logits), retain_graph=True, allow_unused=True
    )
    biases, left = {}, set(range(width))
    for place, gradient in reversed(list(zip(small, gradients, strict=True))):
        if gradient is not None:
            found = gradient.float().cpu().flatten()
            reached = torch.bucketize(found, (sums[1:] + sums[:-1]) / 2).tolist()
            matches = torch.allclose(found, sums[reached], rtol=1e-2)
            if matches and left.issuperset(reached) and len(set(reached)) == len(reached):
                biases[place], left = reached, left.difference(reached)
    return {} if left else biases
