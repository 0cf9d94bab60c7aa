"""A step of torch's Adam in one kernel. On a small network, torch's overhead exceeds the arithmetic."""

import numpy as np
import torch

from monolith_torch.kernels.dense.adam import adam

_MOST_WEIGHTS = 1 << 20  # beyond this, torch's threads gain more than the kernel saves
_OTHER_RULES = ("weight_decay", "amsgrad", "maximize", "capturable", "differentiable")


def take_step(optimizer: torch.optim.Optimizer) -> bool:
    """Steps plain fused Adam on the CPU, after its first step. Otherwise it only returns False."""
    if (
        type(optimizer) is not torch.optim.Adam
        or "step" in vars(optimizer)
        or len(optimizer.param_groups) != 1
    ):
        return False
    [group] = optimizer.param_groups
    is_hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if is_hooked or not group["fused"] or any(map(group.get, _OTHER_RULES)):
        return False
    trained, rows = [parameter for parameter in group["params"] if parameter.grad is not None], []
    for parameter in trained:
        if not (state := optimizer.state.get(parameter)):
            return False
        tensors = parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"], state["step"]
        size = parameter.numel()
        if not all(map(_is_flat, tensors, (size, size, size, size, 1))):
            return False
        rows.append((size, *(each.data_ptr() for each in tensors)))
    if not rows or sum(row[0] for row in rows) > _MOST_WEIGHTS:
        return False
    adam(np.array(rows), *map(float, (group["lr"], *group["betas"], group["eps"])))
    torch.autograd.graph.increment_version(trained)
    return True


def _is_flat(tensor: torch.Tensor, size: int) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and not tensor.is_sparse
    return is_plain and tensor.dtype is torch.float32 and tensor.is_contiguous() and tensor.numel() == size
