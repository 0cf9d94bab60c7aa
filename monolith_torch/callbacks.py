"""Hooks into the training loop, and the built-in learning rate scheduler."""

from monolith_torch.training.callbacks.callback import Callback, Epoch, Stage, Step
from monolith_torch.training.callbacks.lr_scheduler import LRScheduler

__all__ = ["Callback", "Epoch", "LRScheduler", "Stage", "Step"]
