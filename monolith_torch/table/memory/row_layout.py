"""Where each part of a row lies among its bytes, as `kernels/layout.py` describes it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monolith_torch.kernels.cuckoo import ID_BYTES
from monolith_torch.kernels.layout import NO_CLOCK
from monolith_torch.kernels.rows.history import read_histories
from monolith_torch.table.config import TableConfig
from monolith_torch.table.memory.precision import PRECISIONS, Precision

_USAGE_BYTES = 8


@dataclass(frozen=True)
class RowLayout:
    """Its methods take rows as [n, stride] bytes and, but for `histories`, give views of them.

    `time_bytes` is None for rows that only serve, and so have no history.
    """

    dim: int
    precision: Precision
    state_dim: int
    time_bytes: int | None

    @classmethod
    def for_training(cls, config: TableConfig) -> "RowLayout":
        time_bytes = 0 if config.expire_after is None else 8 if config.eviction == "lfu" else 4
        return cls(config.dim, PRECISIONS[config.precision], 0, time_bytes)

    @cached_property
    def state_start(self) -> int:
        return ID_BYTES + (self.precision.row_bytes(self.dim) + 3) // 4 * 4

    @cached_property
    def history_start(self) -> int:
        return self.state_start + 4 * self.state_dim

    @cached_property
    def stride(self) -> int:
        return self.history_start + (0 if self.time_bytes is None else _USAGE_BYTES + self.time_bytes)

    def ids(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, :ID_BYTES].view(np.int64)[:, 0]

    def weights(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, ID_BYTES : ID_BYTES + self.precision.row_bytes(self.dim)].view(self.precision.dtype)

    def state(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, self.state_start : self.history_start].view(np.float32)

    def usage(self, rows: np.ndarray) -> np.ndarray:
        """Its count holds only in a table that evicts by frequency, or in which nothing expires."""
        return rows[:, self.history_start : self.history_start + _USAGE_BYTES].view(np.int64)[:, 0]

    def histories(self, rows: np.ndarray) -> np.ndarray:
        """Each row's last-seen time and usage."""
        if self.time_bytes is None:
            return np.full((len(rows), 2), (NO_CLOCK, 0))
        histories = np.empty((len(rows), 2), np.int64)
        read_histories(rows, self.history_start, self.time_bytes, histories)
        return histories
