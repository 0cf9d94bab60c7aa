"""A device other than the CPU, for machines that have none.

Its tensors hold real numbers, and are as strict as a GPU's: they mix with no CPU tensor but a scalar, give no
NumPy array, and draw from a generator of their own. It shows where tensors are, and nothing else about CUDA.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

SIMULATED = torch.device("lazy", 0)  # a kind of device that every build of torch knows by name

_aten = torch.ops.aten
_CROSSING = (_aten._to_copy.default, _aten.copy_.default, _aten.index.Tensor)
_generator = torch.Generator()
_module = SimpleNamespace(
    manual_seed=_generator.manual_seed,
    get_rng_state=lambda _: _generator.get_state(),
    set_rng_state=lambda state, _: _generator.set_state(state),
)


def needs_gpus(count):
    reason = f"needs {count} CUDA GPU{'s' * (count > 1)}, and torch finds {torch.cuda.device_count()}"
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=reason)


class _Remote(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        remote = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=SIMULATED, **layout
        )
        remote.held = values
        return remote

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise RuntimeError("the simulated device is not open in this thread")

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("a tensor on the device cannot be converted to NumPy")
        return self.held.numpy(force=True)


class _Device(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        remotes = {id(each.held): each for each in tensors if isinstance(each, _Remote)}
        if remotes and function not in _CROSSING and any(each.is_cpu and each.ndim for each in tensors):
            raise RuntimeError(f"{function} has tensors on two devices")
        is_remote = bool(remotes) and (function is not _aten.copy_.default or not args[0].is_cpu)
        if kwargs.get("device") is not None:
            is_remote, kwargs["device"] = kwargs["device"].type == SIMULATED.type, torch.device("cpu")
        args, kwargs = tree_map_only(_Remote, lambda each: each.held, (args, kwargs))
        if not is_remote:
            return function(*args, **kwargs)
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(_generator.get_state())
            result = function(*args, **kwargs)
            _generator.set_state(torch.get_rng_state())

        def remote(value):
            if not isinstance(value, torch.Tensor):
                return value
            return remotes[id(value)] if id(value) in remotes else _Remote(value)

        return tree_map(remote, result)


@contextmanager
def simulated_device():
    swaps = torch.__future__.get_swap_module_params_on_conversion()
    # As on a GPU, a parameter that is moved stays the same object.
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        with _Device(), mock.patch.object(torch, SIMULATED.type, _module, create=True):
            yield SIMULATED
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swaps)
