"""Calling a model, built-in or not."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from monolith_torch.errors import InputError
from monolith_torch.features.batch import Batch
from monolith_torch.features.labels import EXTRA_LOSS
from monolith_torch.tasks import Tasks


def logits_of(model: nn.Module, batch: Batch, tasks: Tasks) -> torch.Tensor:
    """The model's output as float32 [batch, tasks.width]."""
    return joined(model(batch), len(batch), tasks, model)


def joined(returned: Any, rows: int, tasks: Tasks, model: nn.Module) -> torch.Tensor:
    """What `model` returned, a tensor or named outputs, as float32 [rows, tasks.width]."""
    who = f"{type(model).__name__}.forward"
    if not isinstance(returned, Mapping):
        return _checked(returned, rows, tasks.width, f"{who} must return logits")
    if absent := [name for name in tasks.names if name not in returned]:
        raise InputError(f"{who} must return an output for the label {absent[0]!r}, and has {list(returned)}")
    parts = [
        _checked(returned[t.name], rows, t.width, f"{who} must return {t.name!r} as logits") for t in tasks
    ]
    return torch.cat(parts, dim=1)


def extra_loss(returned: Any, tasks: Tasks, model: nn.Module) -> torch.Tensor | None:
    """The named output "loss", as its mean over the batch."""
    loss = (
        returned.get(EXTRA_LOSS) if isinstance(returned, Mapping) and EXTRA_LOSS not in tasks.names else None
    )
    if loss is not None and not isinstance(loss, torch.Tensor):
        raise InputError(f"{type(model).__name__}.forward must return 'loss' as a tensor, not {loss!r}")
    return None if loss is None else loss.float().mean()


def _checked(outputs: Any, rows: int, width: int, rule: str) -> torch.Tensor:
    if not isinstance(outputs, torch.Tensor):
        raise InputError(f"{rule}, not {type(outputs).__name__}")
    if outputs.shape == (rows,):
        outputs = outputs[:, None]
    if outputs.shape != (rows, width):
        raise InputError(
            f"{rule} of shape [{rows}, {width}], one for each example and label or class, and returned "
            f"{list(outputs.shape)}"
        )
    return outputs.float()
