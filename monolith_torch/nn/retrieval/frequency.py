"""Estimates how often each item occurs in a stream, from its own most recent occurrences.

A rate is a count divided by its exposure: the number of examples over which it was gathered. Both start when
the item first occurs, so a new item is not penalized for earlier examples. Both are scaled down once the
count exceeds a limit, its memory.
"""

from dataclasses import dataclass, replace

import numpy as np

ENTRY_WIDTH = 9
_HALF = 2**24  # a float32 is exact up to here
_ROW_MEMORY = 32
# Popularity uses the latest eighth of an item's positives, so a brief trend is forgotten quickly, and a
# lasting favourite is measured precisely.
_SHARE_REMEMBERED, _LEAST_MEMORY, _MOST_MEMORY = 1 / 8, 4, 512
_PRIOR = 0.1  # the positives that an item starts with, at the rate of an average one


@dataclass(frozen=True)
class Frequencies:
    """A row for each item. `counts` and `exposures` have a column for all rows, and one for positives.

    last        how many examples the run had seen when the item last came
    dated       the time of its newest row, in milliseconds
    positives   all that it has had
    """

    last: np.ndarray
    dated: np.ndarray
    counts: np.ndarray
    exposures: np.ndarray
    positives: np.ndarray

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> "Frequencies":
        values = rows.astype(np.float64)
        last, dated = (values[:, 0:2] * _HALF + values[:, 2:4]).T
        return cls(last, dated, values[:, 4:6], values[:, 6:8], rows[:, 8])

    def to_rows(self) -> np.ndarray:
        high, low = np.divmod(np.column_stack([self.last, self.dated]), _HALF)
        return np.column_stack([high, low, self.counts, self.exposures, self.positives]).astype(np.float32)

    def shares(self, now: float) -> np.ndarray:
        """Returns each item's fraction of the examples, after `now` of them. It is 0 for an unseen item."""
        return self.counts[:, 0] / np.maximum(self._exposures(now)[:, 0], 1)

    def popularity(self, now: float, usual_gap: float) -> np.ndarray:
        """The log of its rate of positives over an average item's, which has one in `usual_gap` examples."""
        counts, exposures = self.counts[:, 1], self._exposures(now)[:, 1]
        ratios = np.divide(counts * usual_gap, exposures, out=np.ones(len(counts)), where=counts > 0)
        return np.log(ratios).astype(np.float32)

    def begun(self, now: float, usual_gap: float) -> "Frequencies":
        """An item that has yet to come in an example starts `now`, as an average one."""
        is_new = self.counts[:, 0] == 0
        counts, exposures = self.counts.copy(), self.exposures.copy()
        counts[is_new], exposures[is_new] = (0, _PRIOR), (0, _PRIOR * usual_gap)
        return replace(self, last=np.where(is_new, now, self.last), counts=counts, exposures=exposures)

    def after(self, counts: np.ndarray, dated: np.ndarray, now: float) -> "Frequencies":
        """Returns the frequencies after a step that ended at `now`."""
        totals, positives = self.counts + counts, self.positives + counts[:, 1]
        memories = np.full(totals.shape, float(_ROW_MEMORY))
        memories[:, 1] = np.minimum(_LEAST_MEMORY + _SHARE_REMEMBERED * positives, _MOST_MEMORY)
        kept = memories / np.maximum(totals, memories)
        last, dated = np.full(len(counts), now), np.maximum(self.dated, dated)
        return Frequencies(last, dated, totals * kept, self._exposures(now) * kept, positives)

    def _exposures(self, now: float) -> np.ndarray:
        return self.exposures + np.maximum(now - self.last, 0)[:, None]
