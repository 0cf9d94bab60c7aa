"""A batch size that needs no tuning: small while there is little data, and growing."""

from dataclasses import dataclass

import torch

from monolith_torch import optim

# The size that the default rates are for. A growing batch's loss is divided by it, so that an example's
# gradient, and with it the sums that Adagrad and FTRL keep, do not depend on the batch that it came in.
BASE_SIZE = 1024
_LEAST, _MOST = 128, 8192
# A batch is 1/_SHARE of the examples seen so far, so that each step changes the model about equally. If the
# pass has more rows than that, they count instead: the start of a long pass matters little by its end.
_SHARE = 800
_LEAST_STEPS = 64  # in a pass whose batches are larger than usual
_SCALE_FREE = (optim.Adagrad, optim.RowWiseAdagrad, optim.Adam, optim.FTRL)
_SCALE_FREE_DENSE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad)


def grown(seen: int, rows: int | None) -> int:
    """The batch size of a worker that has trained on `seen` examples. `rows` is None for a stream."""
    if rows is None:  # a slow stream gives small batches of itself
        size = max(seen // _SHARE, BASE_SIZE)
    else:
        size = min(max(seen, rows) // _SHARE, max(rows // _LEAST_STEPS, BASE_SIZE))
    # A power of two, since memory and matrix products are set up anew for each size.
    return min(max(1 << size.bit_length() >> 1, _LEAST), _MOST)


@dataclass
class BatchSizes:
    """A worker's batch size: `fixed`, or else a function of example counts, so that runs repeat.

    `inherited` counts the examples of the run that a warm start began from. In a batch pass the size is
    multiplied by `factor`.
    """

    fixed: int | None
    workers: int
    inherited: int = 0
    most: int = _MOST
    factor: int = 1

    def after(self, examples: int, rows: int | None) -> int:
        """The size after `examples`, in a pass over `rows`. Both are totals over all workers."""
        seen = (self.inherited + examples) // self.workers
        return self.fixed or min(grown(seen, rows and rows // self.workers), self.most) * (
            self.factor if rows else 1
        )

    def freeze(self) -> None:
        """Keep the size constant, for a setting whose meaning depends on it, such as a count of steps."""
        self.fixed = self.fixed or BASE_SIZE


def suits_any_size(optimizer: optim.Combined) -> bool:
    """Whether the optimizer's updates are invariant to the scale of the gradients."""
    kinds = all(type(each) in (*_SCALE_FREE, *_SCALE_FREE_DENSE) for each in optimizer.optimizers)
    return kinds and not any(group.get("weight_decay") for group in optimizer.param_groups)
