"""Which tensors a kernel can stand in for PyTorch on, and how it takes them."""

import numpy as np
import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def suit_kernels(*tensors: torch.Tensor) -> bool:
    """Real float32 tensors in host memory, in a call that nothing is tracing or transforming."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    return all(type(each) in _PLAIN and each.is_cpu and each.dtype == torch.float32 for each in tensors)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    same = tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor
    return np.ascontiguousarray(same.numpy(force=True))
