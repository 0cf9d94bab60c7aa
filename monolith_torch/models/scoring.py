"""Calling a model, built-in or not."""

import torch
from torch import nn

from monolith_torch.errors import InputError
from monolith_torch.features.batch import Batch


def logits_of(model: nn.Module, batch: Batch, labels: int) -> torch.Tensor:
    """The model's output as float32 [batch, labels]. With one label it may return [batch]."""
    logits = model(batch)
    if not isinstance(logits, torch.Tensor):
        raise InputError(f"{type(model).__name__}.forward must return logits, not {type(logits).__name__}")
    if logits.shape == (len(batch),):
        logits = logits[:, None]
    if logits.shape != (len(batch), labels):
        raise InputError(
            f"{type(model).__name__}.forward must return logits of shape [{len(batch)}, {labels}], one for "
            f"each example and label, and returned {list(logits.shape)}"
        )
    return logits.float()
