"""A batch size that needs no tuning: small while the model is young, and growing."""

from dataclasses import dataclass

import torch

from monolith_torch import optim

# The size that the default rates are for. A growing batch's loss is divided by it, so that an example's
# gradient, and with it the sums that Adagrad and FTRL keep, do not depend on the batch that it came in.
USUAL = 1024
_LEAST, _MOST = 128, 8192
# A batch is at most this share of what the model has seen, so that each step changes it about as little.
_SHARE_OF_SEEN = 200
_LEAST_STEPS = 64  # in a pass whose batches are larger than usual
_SCALE_FREE = (optim.Adagrad, optim.RowWiseAdagrad, optim.Adam, optim.FTRL)
_SCALE_FREE_DENSE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad)


def grown(examples: int) -> int:
    return min(max(_power_of_two(examples // _SHARE_OF_SEEN), _LEAST), _MOST)


def _power_of_two(at_most: int) -> int:
    """So that a run has few sizes, for each of which memory and matrix products are set up anew."""
    return 1 << at_most.bit_length() >> 1


@dataclass
class BatchSizes:
    """A worker's batch: `fixed`, or else a function of counts of examples alone, so that it repeats.

    `inherited` are the examples of the run that this one began from.
    """

    fixed: int | None
    workers: int
    inherited: int = 0

    def after(self, examples: int, rows: int | None) -> int:
        """Once all workers together have trained on so many, in a pass over `rows` or on a stream."""
        most = _MOST if rows is None else max(_power_of_two(rows // self.workers // _LEAST_STEPS), USUAL)
        return self.fixed or min(grown((self.inherited + examples) // self.workers), most)

    def hold(self) -> None:
        """For a setting that counts in steps, and so means something else at another size."""
        self.fixed = self.fixed or USUAL


def suits_any_size(optimizer: optim.Combined) -> bool:
    """Whether its steps stay as long when gradients are summed over more examples."""
    kinds = all(type(each) in (*_SCALE_FREE, *_SCALE_FREE_DENSE) for each in optimizer.optimizers)
    return kinds and not any(group.get("weight_decay") for group in optimizer.param_groups)
