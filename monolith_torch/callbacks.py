"""Hooks into the training loop. docs/callbacks.md describes them."""

from monolith_torch.training.callbacks.callback import Callback, Epoch, Stage, Step
from monolith_torch.training.callbacks.lr_scheduler import LRScheduler

__all__ = ["Callback", "Epoch", "LRScheduler", "Stage", "Step"]
