"""Starting any model at the base rate of the whole team's examples."""

import torch
from torch import nn

from monolith_torch.checkpoint.saved_model import original
from monolith_torch.features.batch import Batch
from monolith_torch.models import Model
from monolith_torch.models.base_rate import BaseRate, trained_state
from monolith_torch.tasks import Tasks
from monolith_torch.training.workers import WorkerGroup


class Calibration:
    """A `Model` has a `BaseRate` of its own. In any other module, the biases of the output move instead."""

    def __init__(self, model: nn.Module, workers: WorkerGroup) -> None:
        self._workers, self._parameters = workers, list(model.parameters())
        self._base_rate = inner.base_rate if isinstance(inner := original(model), Model) else None
        self._is_outside = self._must_search = self._base_rate is None
        self._biases: dict[int, list[int]] = {}  # a parameter's place, and the labels that it is added to
        self._stored: dict[str, torch.Tensor] | None = {}

    def learn(self, logits: torch.Tensor | None, batch: Batch | None, tasks: Tasks) -> torch.Tensor | None:
        """Take in a step's logits, and return them as the loss is to see them. Every worker calls this."""
        if self._must_search:
            self._search(logits, tasks)
        if self._base_rate is None:
            return logits
        moved, for_loss = self._base_rate.learn(self._workers.sum(self._base_rate.totals(logits, batch)))
        with torch.no_grad():
            for place, labels in self._biases.items():
                bias = self._parameters[place]
                bias.add_(moved[labels].view(bias.shape).to(bias))
        return None if logits is None else logits + for_loss.to(logits)

    def state_dict(self) -> dict[str, torch.Tensor] | None:
        return dict(self._base_rate.state_dict()) if self._is_outside and self._base_rate else self._stored

    def load_state_dict(self, state: dict[str, torch.Tensor] | None) -> None:
        """A snapshot of format 1 has None."""
        self._stored = state

    def _search(self, logits: torch.Tensor | None, tasks: Tasks) -> None:
        found = None if logits is None else (logits.shape[1], _output_biases(logits, self._parameters))
        labels, self._biases = next(filter(None, self._workers.gather(found)))
        self._must_search = False
        if self._biases:
            self._base_rate = BaseRate(tasks)
            if self._stored is None:
                self._base_rate.set_extra_state(trained_state(labels))
            elif self._stored:
                self._base_rate.load_state_dict(self._stored)


def _output_biases(logits: torch.Tensor, parameters: list[nn.Parameter]) -> dict[int, list[int]]:
    """Parameters that are added to the logits as they are: an element for every label, or nothing."""
    labels = logits.shape[1]
    small = {
        place: parameter
        for place, parameter in enumerate(parameters)
        if parameter.requires_grad and parameter.numel() in (1, labels) and type(parameter) is nn.Parameter
    }
    if not small or not logits.requires_grad:
        return {}
    # Whatever flows back into a label's logits reaches its bias as a plain sum.
    probe = torch.rand(logits.shape, generator=torch.Generator().manual_seed(0)) + torch.arange(1, labels + 1)
    sums = probe.sum(dim=0)
    gradients = torch.autograd.grad(
        logits, list(small.values()), probe.to(logits), retain_graph=True, allow_unused=True
    )
    biases, left = {}, set(range(labels))
    for place, gradient in reversed(list(zip(small, gradients, strict=True))):
        if gradient is not None:
            matches = torch.isclose(gradient.float().cpu().reshape(-1, 1), sums, rtol=1e-2)
            reached = matches.int().argmax(dim=1).tolist()
            if matches.any(dim=1).all() and left.issuperset(reached) and len(set(reached)) == len(reached):
                biases[place], left = reached, left.difference(reached)
    return {} if left else biases
