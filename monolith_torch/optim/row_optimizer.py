"""What all row optimizers share: a step turns the gradients of rows into one push for each store."""

import abc
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from monolith_torch.errors import InputError
from monolith_torch.kernels.updates import flag_non_finite
from monolith_torch.nn.eager import spare_compiler
from monolith_torch.nn.row_parameter import PendingUpdate, RowParameter
from monolith_torch.table.store import Push, Store, Update
from monolith_torch.table.threads import spread_evenly

Group = dict[str, Any]

for _method in ("add_param_group", "zero_grad", "state_dict", "load_state_dict"):
    spare_compiler(getattr(torch.optim.Optimizer, _method))


class RowOptimizer(torch.optim.Optimizer, abc.ABC):
    """The base of the row optimizers.

    Only the rows that were looked up since `zero_grad` are updated. Their state is stored with them in the
    table, so it is saved by the model's `state_dict`.
    """

    updates_rows = True

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if not all(isinstance(parameter, RowParameter) for parameter in self.param_groups[-1]["params"]):
            del self.param_groups[-1]
            raise InputError(
                f"mt.optim.{type(self).__name__} updates only rows: give it mt.sparse_parameters(model), and "
                "give mt.dense_parameters(model) to an optimizer from torch.optim"
            )
        for name, value in self.param_groups[-1].items():
            numbers = value if name == "betas" else [value] if name in self.defaults else []
            if not all(0 <= number < (1 if name == "betas" else np.inf) for number in numbers):
                raise InputError(f"{name}={value} is out of range")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the rows that have gradients, and admits and evicts rows by their tables' settings.

        Args:
            closure: A function that recomputes the loss and its gradients. It is called first.

        Returns:
            What `closure` returned, or None.

        Raises:
            FloatingPointError: A row's gradient is not finite. Nothing has been updated.
            InputError: The rows come from `mt.load`, which leaves out their optimizer state.
        """
        loss = evaluate(closure)
        push(self.updates())
        return loss

    def updates(self) -> Iterator[tuple[PendingUpdate, Update]]:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None or parameter.touched is None:
                    continue
                if parameter.pending() is None and not parameter.touched.counts.any():
                    continue  # applied already, and then zeroed in place
                self.state[parameter]["step"] = steps = self.state[parameter].get("step", 0) + 1
                rule, settings = self.rule(group, steps)
                gradients = parameter.grad.detach().contiguous().numpy()
                floats = {name: float(value) for name, value in settings.items()}
                yield parameter.touched, Update(parameter.segment_number, gradients, rule, floats)

    @abc.abstractmethod
    def rule(self, group: Group, step: int) -> tuple[int, Mapping[str, Any]]:
        """The rule of `kernels/updates.py` for this step, counted from 1, and its settings."""


def evaluate(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def push(updates: Iterable[tuple[PendingUpdate, Update]]) -> None:
    """Apply all of the updates or, if any gradient is not finite, none."""
    by_ids: dict[PendingUpdate, list[Update]] = {}
    for touched, update in updates:
        _check_finite(touched, update)
        by_ids.setdefault(touched, []).append(update)
    by_store: dict[Store, list[Push]] = {}
    for touched, own in by_ids.items():
        request = Push(
            touched.batch, touched.counts, touched.missed, touched.first_values, touched.binding.clock, own
        )
        by_store.setdefault(touched.binding.store, []).append(request)
        # Occurrences count once, however many optimizers and steps use this gradient.
        touched.counts = np.zeros(len(touched.counts), np.int32)
    for store, pushes in by_store.items():
        store.push(pushes)


def _check_finite(touched: PendingUpdate, update: Update) -> None:
    batch = touched.batch
    is_bad = np.zeros(1, np.bool_)
    spread_evenly(flag_non_finite, batch.offsets, update.gradients, is_bad)
    if is_bad[0]:
        place = np.isfinite(update.gradients).all(axis=1).argmin()
        id_, table = batch.ids[place], batch.tables[batch.table_numbers()[place]]
        raise FloatingPointError(
            f"the gradient of id {id_} in table {table!r} is not finite; no row was changed"
        )
