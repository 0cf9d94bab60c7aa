"""How PyTorch gets to see the gradients of rows that it does not hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from monolith_torch.errors import InputError
from monolith_torch.kernels.layout import NO_CLOCK
from monolith_torch.table.distinct import find_distinct
from monolith_torch.table.store import Store, TableIds

_ZERO = torch.zeros((), device="cpu")


@dataclass
class Binding:
    """Where a module's rows are, and the event time that its pushes carry."""

    store: Store
    clock: int = NO_CLOCK


@dataclass(eq=False)
class PendingUpdate:
    """The distinct ids behind a gradient, with what their push must know of their pull."""

    binding: Binding
    batch: TableIds
    counts: np.ndarray
    missed: np.ndarray
    first_values: np.ndarray | None
    # A token for each lookup in `counts`, so that a second backward pass through one does not count again.
    lookups: set[object] = field(default_factory=lambda: {object()})


class RowParameter(nn.Parameter):
    """Represents one segment of the rows of some tables. It holds no weights.

    Its `.grad` has a row for each id in `touched`, so that zeroing, clipping and unscaling work on it as on
    any other gradient.
    """

    segment: str
    segment_number: int
    group: str
    touched: PendingUpdate | None
    _grad_version: int

    def __new__(cls, segment: str, number: int, dim: int, group: str, trained: bool = True) -> "RowParameter":
        parameter = torch.Tensor._make_subclass(cls, _ZERO.expand(0, dim), True)
        parameter.register_hook(_refuse_direct_gradient)
        parameter.segment, parameter.segment_number, parameter.group = segment, number, group
        parameter.touched = None
        parameter.requires_grad_(trained)
        return parameter

    def __reduce_ex__(self, protocol: Any) -> Any:
        return RowParameter, (
            self.segment,
            self.segment_number,
            self.shape[1],
            self.group,
            self.requires_grad,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "RowParameter":
        return RowParameter(*self.__reduce_ex__(None)[1])

    def detach(self) -> torch.Tensor:
        return _ZERO.new_zeros(self.shape)  # DDP writes to this, and a stride of zero forbids that

    def pending(self) -> PendingUpdate | None:
        """The ids of the gradient, unless that has been cleared, in either of `zero_grad`'s two ways."""
        if self.grad is None or (self.grad._version != self._grad_version and not self.grad.any()):
            return None
        return self.touched

    def set_gradient(self, touched: PendingUpdate, gradient: torch.Tensor) -> None:
        self.grad = None
        if self.shape != gradient.shape:
            self.data = _ZERO.expand(gradient.shape)  # a gradient must have its parameter's shape
        self.grad, self.touched, self._grad_version = gradient, touched, gradient._version


def accumulate(touched: PendingUpdate, gradients: Sequence[tuple[RowParameter, torch.Tensor]]) -> None:
    """Add one lookup's gradients to what the parameters hold already, summing by id."""
    unions: dict[PendingUpdate, tuple[PendingUpdate, torch.Tensor]] = {}
    for parameter, gradient in gradients:
        earlier = parameter.pending()
        if earlier is None or parameter.grad is None:
            parameter.set_gradient(touched, gradient)
            continue
        # Segments that shared their ids go on sharing them, and so travel in one push.
        if earlier not in unions:
            unions[earlier] = _unite(earlier, touched)
        union, places = unions[earlier]
        summed = gradient.new_zeros(len(union.counts), gradient.shape[1])
        parameter.set_gradient(union, summed.index_add_(0, places, torch.cat([parameter.grad, gradient])))


def _unite(earlier: PendingUpdate, later: PendingUpdate) -> tuple[PendingUpdate, torch.Tensor]:
    """The union, and the place in it of each id of `earlier` and then of `later`."""
    numbers = np.concatenate([earlier.batch.table_numbers(), later.batch.table_numbers()])
    by_table = np.argsort(numbers, kind="stable")
    ids = np.concatenate([earlier.batch.ids, later.batch.ids])[by_table]
    batch, _, inverse = find_distinct(
        TableIds(later.batch.tables, earlier.batch.offsets + later.batch.offsets, ids)
    )
    places = np.empty(len(ids), np.int64)
    places[by_table] = inverse + batch.offsets[numbers[by_table]]

    counts, missed = np.zeros(len(batch.ids), np.int32), np.zeros(len(batch.ids), bool)
    union = PendingUpdate(later.binding, batch, counts, missed, None, earlier.lookups | later.lookups)
    of_earlier, of_later = np.split(places, [len(earlier.counts)])
    for part, own in ((later, of_later), (earlier, of_earlier)):
        if own is not of_later or not later.lookups <= earlier.lookups:
            union.counts[own] += part.counts
        union.missed[own] |= part.missed
        if part.first_values is not None:
            if union.first_values is None:
                union.first_values = np.zeros((len(batch.ids), part.first_values.shape[1]), np.float32)
            union.first_values[own[part.missed]] = part.first_values[part.missed]
    return union, torch.from_numpy(places)


def _refuse_direct_gradient(gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        raise InputError(
            "a loss on model.parameters() cannot reach the rows of a dynamic table. Use "
            "mt.dense_parameters(model) in the loss, and weight_decay in the optimizer from mt.optim"
        )


def _refuse_stock_optimizers(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if getattr(optimizer, "updates_rows", False):
        return
    for group in optimizer.param_groups:
        if any(
            isinstance(parameter, RowParameter) and parameter.requires_grad for parameter in group["params"]
        ):
            raise InputError(
                f"{type(optimizer).__name__} cannot update the rows of a dynamic table. Give it "
                "mt.dense_parameters(model), and give mt.sparse_parameters(model) to an optimizer from "
                "mt.optim, such as mt.optim.Adagrad"
            )


register_optimizer_step_pre_hook(_refuse_stock_optimizers)
