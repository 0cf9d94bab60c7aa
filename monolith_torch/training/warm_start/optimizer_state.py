"""The state of the old run's optimizers, for the new model's parameters."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from monolith_torch.nn.model_tables import dense_parameters
from monolith_torch.optim import Combined
from monolith_torch.optim.row_optimizer import RowOptimizer
from monolith_torch.training.optimizers import load_state, parameter_names
from monolith_torch.training.warm_start.weights import Origin

logger = logging.getLogger(__name__)

# For each parameter, the class of its optimizer and its state there.
States = dict[torch.Tensor | None, tuple[str, Mapping[str, Any]]]

_FEW_STEPS = 10


def stored_states(old: nn.Module, stored: Mapping[str, Any]) -> States:
    """From `TrainStep.state_dict`. Without names, only an optimizer of all dense parameters is known."""
    parameters = {name: parameter for parameter, name in parameter_names(old).items()}
    dense, states = dense_parameters(old), States()
    for place, ((kind, *sizes), state) in enumerate(zip(stored["kinds"], stored["states"], strict=True)):
        if "names" in stored:
            own = [parameters.get(name) for name in stored["names"][place]]
        elif sizes == [len(dense)] and not any(type(each.get("step")) is int for each in state.values()):
            own = list(dense)
        else:
            continue
        states |= {own[number]: (kind, each) for number, each in state.items()}
    return states


def carry_state(
    optimizer: Combined, origins: Mapping[torch.Tensor, Origin], states: States, stored: Mapping[str, Any]
) -> None:
    """Copy the old optimizer state. `origins` is keyed by the new model's parameters."""
    # A row optimizer keeps only its count of steps here, as a plain number. The rest is in the rows.
    counts = [each.get("step") for state in stored["states"] for each in state.values()]
    row_steps = max((count for count in counts if type(count) is int), default=0)
    had_state = any(each.keys() - {"step"} for state in stored["states"] for each in state.values())
    has_state = False
    for each in optimizer.optimizers:
        members = [(group, parameter) for group in each.param_groups for parameter in group["params"]]
        state = dict(each.state_dict()["state"])
        for number, (group, parameter) in enumerate(members):
            origin = origins.get(parameter)
            if isinstance(each, RowOptimizer):
                state[number] = {"step": row_steps}
            elif origin and (found := states.get(origin.tensor)) and found[0] == type(each).__name__:
                state[number], has_state = _moved(found[1], origin, group.get("betas")), True
        load_state(each, state)
    if had_state and not has_state:
        logger.warning("The dense optimizer is not that of the old run, so its state is reset.")


def _moved(state: Mapping[str, Any], origin: Origin, betas: Sequence[float] | None) -> dict[str, Any]:
    moved = {
        name: origin.moved(value)
        if name != "step" and getattr(value, "shape", None) == origin.tensor.shape
        else value
        for name, value in state.items()
    }
    if origin.has_added and betas and "exp_avg_sq" in moved and (steps := float(moved["step"])) > _FEW_STEPS:
        # Adam counts steps by tensor. After many it corrects no bias, and would move added weights by up to
        # six times its rate. So the count is set back, and the moments too: corrected, they stay the same.
        moved["step"] = torch.full_like(moved["step"], _FEW_STEPS)
        for name, beta in {"exp_avg": betas[0], "exp_avg_sq": betas[1], "max_exp_avg_sq": betas[1]}.items():
            if name in moved:
                moved[name] = moved[name] * ((1 - beta**_FEW_STEPS) / (1 - beta**steps))
    return moved
