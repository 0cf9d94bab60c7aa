"""Collective operations among a run's workers. With one worker they do nothing."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist

from monolith_torch.data.source import Share
from monolith_torch.ps.host_group import host_group

_Value = TypeVar("_Value")


class WorkerGroup:
    """Every worker must make the same calls in the same order."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group, self._host_group = group, None if group is None else host_group(group)
        self.share = Share() if group is None else Share(group.rank(), group.size())
        self.size, self.is_leader = self.share.count, self.share.index == 0

    def gather(self, value: _Value) -> list[_Value]:
        """Each worker's value, the leader's first."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._host_group)
        return values

    def gather_numbers(self, numbers: Sequence[float]) -> list[Sequence[float]]:
        """As `gather`, and quick enough for every step."""
        if self.size == 1:
            return [numbers]
        table = np.zeros((self.size, len(numbers)))
        table[self.share.index] = numbers
        return self.sum(torch.from_numpy(table)).tolist()

    def wait_for_all(self) -> None:
        self.gather_numbers([0])

    def on_leader(self, action: Callable[[], _Value]) -> _Value:
        """Run `action` on the leader while the others wait. All get its result or its exception."""
        if self.size == 1:
            return action()
        outcome: tuple[Any, Exception | None] = (None, None)
        try:
            outcome = (action() if self.is_leader else None, None)
        except Exception as failure:
            outcome = (None, failure)
        result, error = self.gather(outcome)[0]
        if error is not None:
            raise outcome[1] or error
        return cast(_Value, result)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self._group_for(tensor))
        return tensor

    def sum_gradients(self, parameters: Sequence[torch.Tensor]) -> None:
        """A worker that had no examples adds zeros."""
        if self.size == 1 or not parameters:
            return
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
        summed = self.sum(torch.cat([gradient.reshape(-1) for gradient in gradients]))
        for parameter, part in zip(parameters, summed.split([p.numel() for p in parameters]), strict=True):
            parameter.grad = part.view_as(parameter).to(parameter.dtype)

    @torch.no_grad()
    def copy_from(self, worker: int, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor, group=self._group_for(tensor), group_src=worker)

    def _group_for(self, tensor: torch.Tensor) -> dist.ProcessGroup | None:
        return self._host_group if tensor.is_cpu else self._group
