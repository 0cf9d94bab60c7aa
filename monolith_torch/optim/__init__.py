"""Optimizers for the rows of dynamic tables."""

from monolith_torch.optim.combined import Combined
from monolith_torch.optim.rules import FTRL, SGD, Adagrad, Adam, RowWiseAdagrad

__all__ = ["FTRL", "SGD", "Adagrad", "Adam", "Combined", "RowWiseAdagrad"]
