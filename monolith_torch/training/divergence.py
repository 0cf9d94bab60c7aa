"""Detecting a model that has diverged."""

from typing import NoReturn

import numpy as np

from monolith_torch.errors import DivergedError

_LARGE_LOGIT = 50.0  # odds of 10^21, which a healthy model gives only where it is right
_HUGE_LOGIT = 1e4
_WINDOW = 256  # examples at least, so that a few odd records end no run
_LARGE_FRACTION, _LEAST_WRONG = 0.05, 3


class Divergence:
    """Ends a run whose logits are not finite, or are very large after having been normal.

    A module that reads unscaled numeric features may start with large logits and recover, which is why they
    must have been normal first. A regression's output is measured in standard deviations of its label.
    """

    def __init__(self) -> None:
        self._was_normal = False
        self._recent = np.empty(0, np.float32)

    def watch(self, errors: np.ndarray) -> None:
        """Add a step's `BaseRate.errors`: its logits, signed so that a wrong one is positive."""
        self._recent = np.concatenate([self._recent, errors])[-max(len(errors), _WINDOW) :]
        self.check(self._recent)

    def check(self, errors: np.ndarray) -> None:
        """Check just these errors, without those of earlier steps."""
        sizes = np.abs(errors)
        if not np.isfinite(largest := sizes.max(initial=0)):
            diverged("its logits are not finite")
        if np.count_nonzero(sizes > _LARGE_LOGIT) < _LARGE_FRACTION * len(sizes):
            self._was_normal = True
        elif (
            self._was_normal
            and np.count_nonzero((errors > _LARGE_LOGIT) | (sizes > _HUGE_LOGIT)) >= _LEAST_WRONG
        ):
            diverged(f"its logits have grown to {largest:.0e}")


def diverged(sign: str) -> NoReturn:
    raise DivergedError(
        f"the model has diverged: {sign}. The likely cause is a learning rate that is too high "
        "(optimizer.rows.lr, optimizer.linear.lr or optimizer.dense.lr) or, in a module of your own, a huge "
        "number in the data. It was not saved or published in this state"
    )
