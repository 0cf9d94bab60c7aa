"""Several optimizers as one."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from monolith_torch.errors import InputError
from monolith_torch.nn.eager import is_compiler_loaded
from monolith_torch.optim import dense_adam
from monolith_torch.optim.row_optimizer import RowOptimizer, evaluate, push


class Combined(torch.optim.Optimizer):
    """Wraps several optimizers as one, such as a row optimizer and a dense one.

    Use it where a loop expects a single optimizer, as Lightning does, or to drive them all with one learning
    rate scheduler. Its parameter groups are those of the optimizers that it wraps.

    Args:
        *optimizers: Optimizers from `mt.optim` or `torch.optim`, with no parameter in common.
    """

    updates_rows = True

    def __init__(self, *optimizers: torch.optim.Optimizer) -> None:
        self.optimizers = optimizers
        super().__init__(self._groups(), {})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"optimizers": self.optimizers}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps all row optimizers, in one call to the tables, and then the other optimizers.

        Args:
            closure: A function that recomputes the loss and its gradients. It is called first.

        Returns:
            What `closure` returned, or None.

        Raises:
            FloatingPointError: A row's gradient is not finite. Nothing has been updated.
            InputError: The rows come from `mt.load`, which leaves out their optimizer state.
        """
        loss = evaluate(closure)
        push(pair for each in self.optimizers if isinstance(each, RowOptimizer) for pair in each.updates())
        for optimizer in self.optimizers:
            if not isinstance(optimizer, RowOptimizer) and not dense_adam.take_step(optimizer):
                _step(optimizer)
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not any(param_group is group for group in self._groups()):
            raise InputError("add a parameter group to one of the optimizers before combining them")
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Returns the wrapped optimizers' state dicts, as a list under the key "optimizers".

        The rows' optimizer state is not included: it is in the model's `state_dict`.
        """
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, state_dict["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        self.param_groups = self._groups()  # loading gives each optimizer new ones

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]


def _step(optimizer: torch.optim.Optimizer) -> None:
    """Steps without importing the compiler, which torch's own optimizers do only to mark a graph break."""
    is_plain = type(optimizer).__module__.startswith("torch.optim.") and "step" not in vars(optimizer)
    if is_plain and not (is_compiler_loaded() or optimizer.defaults.get("differentiable")):
        _bare_step(type(optimizer))(optimizer)  # type: ignore[arg-type]
    else:
        optimizer.step()


@functools.cache
def _bare_step(kind: Any) -> Callable[..., Any]:
    return kind.profile_hook_step(torch.no_grad()(inspect.unwrap(kind.step)))
