"""A table's rows as they were at one moment, copied out while the table goes on changing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from monolith_torch.kernels.rows import marks


class RowWriter(Protocol):
    def keep_up(self) -> None:
        """Called between copies, so that they need not pile up."""

    def fail(self, error: BaseException) -> None:
        """Rows may have been lost."""


@dataclass(eq=False)
class Capture:
    """Each row that is `pending` goes to `copy` once: in its turn, or sooner if it is about to change.

    So the table must `preserve` any row before it writes or moves it. The store's lock covers every call.
    `size` is how many rows the table had, and `chunk` the most to copy at a time. One that `has_state`
    depends on how the optimizer's state is laid out.
    """

    pending: np.ndarray
    size: int
    chunk: int
    copy: Callable[[np.ndarray], None]
    writer: RowWriter
    has_state: bool
    _next: int = 0

    @property
    def is_done(self) -> bool:
        return self._next >= self.size

    def preserve(self, numbers: np.ndarray) -> None:
        for start in range(0, len(numbers), self.chunk):
            if not self.is_done:
                self._take(numbers[start : start + self.chunk])
                self.writer.keep_up()

    def advance(self) -> None:
        self._take(None)

    def finish(self) -> None:
        while not self.is_done:
            self.advance()
            self.writer.keep_up()

    def cancel(self) -> None:
        self._next, self.copy = self.size, lambda _: None  # which no longer keeps the table alive

    def _take(self, among: np.ndarray | None) -> None:
        taken = np.empty(min(self.chunk, self.size) if among is None else len(among), np.int64)
        try:
            if among is None:
                count, self._next = marks.take_next(self.pending, self.size, self._next, taken)
            else:
                count = marks.take_among(self.pending, self.size, among, taken)
            if count:
                self.copy(taken[:count])
        except BaseException as error:  # such as Ctrl-C, between taking rows and copying them
            self.writer.fail(error)
            raise
