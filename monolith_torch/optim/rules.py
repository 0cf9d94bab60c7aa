"""The row optimizers. They differ from their `torch.optim` namesakes only in the default learning rate.

The trainer and the command line have the same defaults. They suit a loss that is a mean over a batch, under
which a row is seldom updated and its gradient is small.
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
    """Stochastic gradient descent for embedding rows, as in `torch.optim.SGD`.

    Momentum and weight decay act on a row only in the steps that look it up.

    Args:
        params: What `mt.sparse_parameters` returns, or parameter groups of those.
        lr: The learning rate.
        momentum: The momentum factor.
        dampening: The dampening of the momentum.
        weight_decay: The L2 penalty, which is added to the gradient.
        nesterov: Whether to use Nesterov momentum, which needs a `momentum` and no `dampening`.
        maximize: Whether to maximize the objective instead of minimizing it.

    Raises:
        InputError: A parameter is not one of `mt.sparse_parameters`, or a setting is out of range.
    """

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
    """Adagrad for embedding rows, as in `torch.optim.Adagrad`, with an accumulator for each weight.

    Args:
        params: What `mt.sparse_parameters` returns, or parameter groups of those.
        lr: The learning rate.
        lr_decay: The decay of the learning rate, which is `lr / (1 + (step - 1) * lr_decay)`.
        weight_decay: The L2 penalty, which is added to the gradient.
        initial_accumulator_value: The initial value of the sum of squared gradients.
        eps: A term that is added to the denominator for numerical stability.
        maximize: Whether to maximize the objective instead of minimizing it.

    Raises:
        InputError: A parameter is not one of `mt.sparse_parameters`, or a setting is out of range.
    """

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
    """Adagrad with one accumulator for each row, which needs about half the memory of `Adagrad`.

    The accumulator sums the mean of the row's squared gradients.

    Args:
        params: What `mt.sparse_parameters` returns, or parameter groups of those.
        lr: The learning rate.
        lr_decay: The decay of the learning rate, which is `lr / (1 + (step - 1) * lr_decay)`.
        weight_decay: The L2 penalty, which is added to the gradient.
        initial_accumulator_value: The initial value of the sum of squared gradients.
        eps: A term that is added to the denominator for numerical stability.
        maximize: Whether to maximize the objective instead of minimizing it.

    Raises:
        InputError: A parameter is not one of `mt.sparse_parameters`, or a setting is out of range.
    """

    _rule = updates.ROW_WISE_ADAGRAD


class Adam(RowOptimizer):
    """Adam for embedding rows, as in `torch.optim.Adam`.

    A row is updated only in the steps that look it up, and has its own step count for bias correction.

    Args:
        params: What `mt.sparse_parameters` returns, or parameter groups of those.
        lr: The learning rate.
        betas: The decay rates of the running means of the gradient and of its square.
        eps: A term that is added to the denominator for numerical stability.
        weight_decay: The L2 penalty, which is added to the gradient.
        amsgrad: Whether to use the AMSGrad variant.
        maximize: Whether to maximize the objective instead of minimizing it.
        decoupled_weight_decay: Whether `weight_decay` shrinks the weights directly, as in AdamW.

    Raises:
        InputError: A parameter is not one of `mt.sparse_parameters`, or a setting is out of range.
    """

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
    """FTRL-Proximal (McMahan et al., 2013) for embedding rows.

    It continues from a row's current weights, whether they are initial, assigned or trained by another
    optimizer.

    Args:
        params: What `mt.sparse_parameters` returns, or parameter groups of those.
        lr: The learning rate, which is the paper's alpha.
        beta: The paper's beta, which damps the first updates of a weight.
        l1: The L1 penalty, which sets small weights to exactly zero.
        l2: The L2 penalty.

    Raises:
        InputError: A parameter is not one of `mt.sparse_parameters`, or a setting is out of range.
    """

    def __init__(
        self, params: ParamsT, lr: float = 0.1, beta: float = 0.01, l1: float = 0, l2: float = 0
    ) -> None:
        super().__init__(params, {"lr": lr, "beta": beta, "l1": l1, "l2": l2})

    def rule(self, group: Group, step: int) -> Rule:
        # The rule divides by the learning rate, which a scheduler may bring to 0.
        return updates.FTRL, _kernel_settings(group | {"lr": max(group["lr"], 1e-12)})
