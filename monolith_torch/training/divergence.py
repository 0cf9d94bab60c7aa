"""Telling a model that has diverged from one that is merely wrong."""

from typing import NoReturn

import numpy as np

from monolith_torch.errors import InputError

_LARGE_LOGIT = 50.0  # odds of 10^21, which a sound model gives only where it is right
_HUGE_LOGIT = 1e4
_WINDOW = 256  # examples at least, so that a few odd records end no run
_LARGE_FRACTION, _LEAST_WRONG = 0.05, 3


class Divergence:
    """Logits that are not finite end a run. So do wild ones, in a model that has had tame ones before.

    A regression's output counts in deviations of its label.
    A module that reads raw numbers may begin wild, and come right.
    """

    def __init__(self) -> None:
        self._was_normal = False
        self._recent = np.empty(0, np.float32)

    def watch(self, errors: np.ndarray) -> None:
        """Take in a step's `BaseRate.errors`: its logits, signed so that a wrong one is positive."""
        self._recent = np.concatenate([self._recent, errors])[-max(len(errors), _WINDOW) :]
        self.check(self._recent)

    def check(self, errors: np.ndarray) -> None:
        """Judge by these alone."""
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
    raise InputError(
        f"the model has diverged: {sign}. The likely cause is a learning rate that is too high "
        "(optimizer.rows.lr, optimizer.linear.lr or optimizer.dense.lr) or, in a module of your own, a huge "
        "number in the data. It was not saved or published in this state"
    )
