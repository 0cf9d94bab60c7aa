"""The command line's schedules: the orders in which a trainer goes through its data."""

from monolith_torch.training.schedules.passes import BatchPass, OnlinePass, Passes, to_pass
from monolith_torch.training.schedules.splits import batch, replay

__all__ = ["BatchPass", "OnlinePass", "Passes", "batch", "replay", "to_pass"]
