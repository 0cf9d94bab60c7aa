"""The row optimizers. Where `torch.optim` has one of the same name, only the default rate differs.

These defaults are the trainer's and the command line's too. They suit a loss that is a mean over a batch: a
row is then seldom updated, and its own gradient is small.
"""

from collections.abc import Mapping
from typing import Any

from torch.optim.optimizer import ParamsT

from monolith_torch.errors import InputError
from monolith_torch.kernels import updates
from monolith_torch.optim.row_optimizer import Group, RowOptimizer

Rule = tuple[int, Mapping[str, Any]]


def _kernel_settings(group: Group) -> dict[str, Any]:
    return {name: group[name] for name in updates.NAMES if name in group}


class SGD(RowOptimizer):
    """Momentum and weight decay act on a row only in the steps that look it up."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 2.0,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise InputError("Nesterov momentum needs a momentum and no dampening")
        motion = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "maximize": maximize, **motion})

    def rule(self, group: Group, step: int) -> Rule:
        return updates.MOMENTUM if group["momentum"] else updates.SGD, _kernel_settings(group)


class Adagrad(RowOptimizer):
    """Keeps a sum of squared gradients for each weight."""

    _rule = updates.ADAGRAD

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.05,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        scaling = {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value, "eps": eps}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "maximize": maximize, **scaling})

    def rule(self, group: Group, step: int) -> Rule:
        return self._rule, _kernel_settings(group) | {
            "lr": group["lr"] / (1 + (step - 1) * group["lr_decay"])
        }


class RowWiseAdagrad(Adagrad):
    """Keeps one sum for a whole row, of its mean squared gradient: half the memory of `Adagrad`."""

    _rule = updates.ROW_WISE_ADAGRAD


class Adam(RowOptimizer):
    """Each row follows `torch.optim.Adam` over the steps that look it up, with its own bias correction."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.005,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        moments = {"betas": tuple(betas), "eps": eps, "amsgrad": amsgrad}
        decay = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, {"lr": lr, "maximize": maximize, **moments, **decay})

    def rule(self, group: Group, step: int) -> Rule:
        settings = _kernel_settings(group) | dict(zip(("beta1", "beta2"), group["betas"], strict=True))
        if group["decoupled_weight_decay"]:
            settings |= {"decoupled_weight_decay": group["weight_decay"], "weight_decay": 0}
        return updates.AMSGRAD if group["amsgrad"] else updates.ADAM, settings


class FTRL(RowOptimizer):
    """FTRL-Proximal, with `lr` as the paper's alpha. `l1` sets weak weights to exactly zero.

    It goes on from whatever weights it finds: first values, assigned ones, or another optimizer's.
    """

    def __init__(
        self, params: ParamsT, lr: float = 0.1, beta: float = 0.01, l1: float = 0, l2: float = 0
    ) -> None:
        super().__init__(params, {"lr": lr, "beta": beta, "l1": l1, "l2": l2})

    def rule(self, group: Group, step: int) -> Rule:
        # The rule divides by the rate, which a scheduler may bring to 0.
        return updates.FTRL, _kernel_settings(group | {"lr": max(group["lr"], 1e-12)})
