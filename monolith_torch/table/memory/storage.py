"""The memory of one table, as `kernels/layout.py` describes it."""

import dataclasses
import hashlib
import logging
import threading
from collections.abc import Sequence

import numpy as np

from monolith_torch.kernels import count_min, updates
from monolith_torch.kernels.hashing import first_values
from monolith_torch.kernels.layout import HEADER
from monolith_torch.signals import interrupts_deferred
from monolith_torch.table.change import STATE_DROPPED
from monolith_torch.table.config import TableConfig
from monolith_torch.table.memory.counts import Counts
from monolith_torch.table.memory.cuckoo_map import KeyedRows
from monolith_torch.table.memory.precision import Precision
from monolith_torch.table.memory.row_layout import RowLayout

logger = logging.getLogger(__name__)

STATE_SIZES = updates.STATE_SIZES | {STATE_DROPPED: (0, 0)}
_CHUNK_BYTES = 4 << 20


class Storage:
    """Owns the arrays that a table's header points to. Views of them must not outlive a `reserve`.

    With a `served` precision, rows have nothing but their ids and their weights in that.
    """

    def __init__(self, config: TableConfig, served: Precision | None = None) -> None:
        layout = RowLayout(config.dim, served, 0, None) if served else RowLayout.for_training(config)
        self.index = KeyedRows(layout.stride)
        self._sketch = np.empty(0, np.int64)

        headers = np.zeros(1, HEADER)
        self.address = headers.ctypes.data
        self.header = header = headers[0]
        header["index_at"], header["dim"] = self.index.header.ctypes.data, config.dim
        self._adopt(layout)
        self.configure(config)

    def configure(self, config: TableConfig) -> None:
        """Take settings for rows of the same layout, which have no state or admission counts yet."""
        self.config, self._initializers, header = config, _initializers(config), self.header
        self.counts = Counts(config.min_count, config.sketch_bytes)
        header["initializers_at"] = self._initializers.ctypes.data
        self.reseed(config.seed)
        header["min_count"], header["admit_probability"] = config.min_count, config.admit_probability
        header["counts_at"] = self.counts.header.ctypes.data

    def __len__(self) -> int:
        return len(self.index)

    @property
    def rows(self) -> np.ndarray:
        return self.index.rows

    @property
    def is_served(self) -> bool:
        return self.layout.time_bytes is None

    @property
    def sketch(self) -> np.ndarray:
        return self._sketch[: self.header["sketch_words"]]

    @property
    def rules(self) -> tuple[int, ...]:
        """For each segment, the optimizer rule whose state it holds."""
        return tuple(self.header["rules"][: len(self.config.segments)].tolist())

    def reseed(self, seed: int | None) -> None:
        self.config = dataclasses.replace(self.config, seed=seed)
        identity = hashlib.sha256(f"{seed or 0}:{self.config.name}".encode()).digest()
        self.header["seed"] = int.from_bytes(identity[:8], "little", signed=True)

    def set_sketch(self, words: np.ndarray, bits: int, additions: int) -> bool:
        """Adopts a stored count-min sketch if it has counts and suits this table. Returns whether it did."""
        config, header, line_bytes = self.config, self.header, 8 * count_min.LINE_WORDS
        suits = bits in (4, 8, 16, 32) and 1 < config.min_count < 2**bits and words.nbytes % line_bytes == 0
        is_kept = suits and words.nbytes <= config.sketch_bytes and bool(words.any())
        self._sketch = words.flatten() if is_kept else np.empty(0, np.int64)
        header["sketch_at"], header["sketch_words"] = self._sketch.ctypes.data, len(self._sketch)
        header["sketch_bits"], header["sketch_additions"] = (bits, additions) if is_kept else (0, 0)
        header["sketch_alone"] = is_kept and config.sketch_bytes - words.nbytes < line_bytes
        return is_kept

    def state_sizes(self, rules: Sequence[int]) -> list[int]:
        """The floats of optimizer state that each segment of a row has under these rules."""
        return [
            STATE_SIZES[rule][0] * segment.dim + STATE_SIZES[rule][1]
            for rule, segment in zip(rules, self.config.segments, strict=True)
        ]

    def set_rules(self, rules: Sequence[int]) -> None:
        """Lay the state out for these rules. A segment whose rule stays keeps its state."""
        old_rules, old_starts = self.rules, self.header["state_starts"].tolist()
        if tuple(rules) == old_rules:
            return
        sizes = self.state_sizes(rules)
        starts, kept = np.cumsum([0, *sizes]).tolist(), []
        for number, (segment, size) in enumerate(zip(self.config.segments, sizes, strict=True)):
            if rules[number] == old_rules[number]:
                kept.append((old_starts[number], starts[number], size))
            elif old_rules[number] not in (updates.SGD, STATE_DROPPED) and len(self):
                logger.warning(
                    "Table %r has a new kind of optimizer for %r, whose state is reset.",
                    self.config.name,
                    segment.name,
                )
        with interrupts_deferred(threading.Event(), lambda: False):  # rows half rewritten would be lost
            self.lay_out(dataclasses.replace(self.layout, state_dim=starts[-1]), kept)
            self.header["rules"][: len(sizes)], self.header["state_starts"][: len(sizes)] = rules, starts[:-1]

    def lay_out(self, new: RowLayout, kept: Sequence[tuple[int, int, int]] = ()) -> None:
        """Rewrite the rows where they lie. Of their state, each (old start, new start, size) is `kept`."""
        old, index = self.layout, self.index
        if new == old and not new.state_dim:
            return
        index.widen(new.stride)
        sources, targets, chunk = (
            index.view(old.stride),
            index.view(new.stride),
            _CHUNK_BYTES // new.stride + 1,
        )
        # In the order in which no row is overwritten before it is read.
        for start in range(0, len(self), chunk)[:: -1 if new.stride > old.stride else 1]:
            source = sources[start : start + chunk]
            target = np.zeros((len(source), new.stride), np.uint8)
            new.ids(target)[:] = old.ids(source)
            new.weights(target)[:] = new.precision.convert(old.weights(source))
            for old_start, new_start, size in kept:
                new.state(target)[:, new_start:][:, :size] = old.state(source)[:, old_start:][:, :size]
            if new.time_bytes == old.time_bytes:
                target[:, new.history_start :] = source[:, old.history_start :]
            targets[start : start + chunk] = target
        sources.reshape(-1)[targets.size :] = 0
        self._adopt(new)

    def _adopt(self, layout: RowLayout) -> None:
        self.layout, header = layout, self.header
        self.index.header["stride"], header["precision"] = layout.stride, layout.precision.number
        header["state_start"], header["history_start"] = layout.state_start, layout.history_start
        header["time_bytes"] = layout.time_bytes or 0


def draw_first_values(config: TableConfig, ids: np.ndarray) -> np.ndarray:
    """The rows that a table of this config would give these ids."""
    storage, values = Storage(config), np.empty((len(ids), config.dim), np.float32)
    first_values.draw_rows(storage.address, ids, values)
    return values


def _initializers(config: TableConfig) -> np.ndarray:
    columns = []
    for segment in config.segments:
        scale = segment.init_scale
        columns += segment.dim * [
            {
                "normal": (first_values.NORMAL, 0.0, scale),
                "uniform": (first_values.UNIFORM, -scale, 2 * scale),
                "constant": (first_values.UNIFORM, scale, 0.0),
                "zeros": (first_values.UNIFORM, 0.0, 0.0),
            }[segment.init]
        ]
    return np.array(columns, first_values.INITIALIZER)
