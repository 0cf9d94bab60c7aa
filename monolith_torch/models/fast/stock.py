"""Whether a kernel may stand in for a part of a model: only if the user has changed nothing of it."""

from torch import nn

_METHODS = ("forward_dense", "dense_inputs", "embed")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]


def computes_as(model: nn.Module, owner: type) -> bool:
    """Whether `model` overrides none of `owner`'s computation, and no global module hook is set."""
    is_own = (
        name in vars(model) or getattr(type(model), name) is not getattr(owner, name) for name in _METHODS
    )
    return not any(is_own) and not any(_GLOBAL_HOOKS)


def is_stock(module: nn.Module, kinds: tuple[type, ...]) -> bool:
    own = vars(module)
    return type(module) in kinds and "forward" not in own and not any(map(own.get, _HOOKS))
