"""The memory of one table, as `kernels/layout.py` describes it."""

import dataclasses
import hashlib
import logging
from collections.abc import Sequence

import numpy as np

from monolith_torch.kernels import count_min, layout, updates
from monolith_torch.kernels.hashing import first_values
from monolith_torch.table.change import STATE_DROPPED
from monolith_torch.table.config import TableConfig
from monolith_torch.table.memory.counts import Counts
from monolith_torch.table.memory.cuckoo_map import CuckooMap
from monolith_torch.table.memory.region import Region

logger = logging.getLogger(__name__)

STATE_SIZES = updates.STATE_SIZES | {STATE_DROPPED: (0, 0)}


class Storage:
    """Owns the arrays that a table's header points to. Views of them must not outlive a `reserve`."""

    def __init__(self, config: TableConfig) -> None:
        self.index = CuckooMap()
        self._meta, self._weights, self._state = Region(), Region(), Region()
        self._sketch = np.empty(0, np.int64)
        self._most_rows = 0

        headers = np.zeros(1, layout.HEADER)
        self.address = headers.ctypes.data
        self.header = header = headers[0]
        header["index_at"], header["dim"] = self.index.header.ctypes.data, config.dim
        self.configure(config)
        self.reserve(1)

    def configure(self, config: TableConfig) -> None:
        """Take settings for rows of the same width, which have no state or admission counts yet."""
        self.config, self._initializers, header = config, _initializers(config), self.header
        self.counts = Counts(config.min_count, config.sketch_bytes)
        header["initializers_at"] = self._initializers.ctypes.data
        self.reseed(config.seed)
        header["min_count"], header["admit_probability"] = config.min_count, config.admit_probability
        header["counts_at"] = self.counts.header.ctypes.data

    def __len__(self) -> int:
        return len(self.index)

    @property
    def meta(self) -> np.ndarray:
        return self._meta.view((len(self), layout.META_COLUMNS), np.int64)

    @property
    def weights(self) -> np.ndarray:
        return self._weights.view((len(self), self.config.dim), np.float32)

    @property
    def state(self) -> np.ndarray:
        return self._state.view((len(self), int(self.header["state_dim"])), np.float32)

    @property
    def sketch(self) -> np.ndarray:
        return self._sketch[: self.header["sketch_words"]]

    @property
    def rules(self) -> tuple[int, ...]:
        """For each segment, the optimizer rule whose state it holds."""
        return tuple(self.header["rules"][: len(self.config.segments)].tolist())

    def held_bytes(self) -> int:
        """The memory written so far. That of freed rows counts, since it is kept for the next ones."""
        self._most_rows = max(self._most_rows, len(self))
        row_bytes = 8 * layout.META_COLUMNS + 4 * (self.config.dim + int(self.header["state_dim"]))
        return self._most_rows * row_bytes + self.index.nbytes + self.counts.nbytes + self.sketch.nbytes

    def reserve(self, incoming: int) -> None:
        """Make sure that kernels can add `incoming` rows."""
        if len(self) + incoming > self.header["room"]:
            self._set_room((len(self) + incoming) * 5 // 4)

    def reseed(self, seed: int | None) -> None:
        self.config = dataclasses.replace(self.config, seed=seed)
        identity = hashlib.sha256(f"{seed or 0}:{self.config.name}".encode()).digest()
        self.header["seed"] = int.from_bytes(identity[:8], "little", signed=True)

    def set_sketch(self, words: np.ndarray, bits: int, additions: int) -> bool:
        """Take over a stored count-min sketch, and say so, if it holds counts and suits this table."""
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
        old_state, starts = self.state, np.cumsum([0, *sizes])
        self._state = Region()
        self.header["rules"][: len(sizes)], self.header["state_starts"][: len(sizes)] = rules, starts[:-1]
        self.header["state_dim"] = starts[-1]
        self._set_room(int(self.header["room"]))
        for number, (segment, size) in enumerate(zip(self.config.segments, sizes, strict=True)):
            if rules[number] == old_rules[number]:
                kept = old_state[:, old_starts[number] : old_starts[number] + size]
                self.state[:, starts[number] : starts[number + 1]] = kept
            elif old_rules[number] not in (updates.SGD, STATE_DROPPED) and len(self):
                logger.warning(
                    "Table %r has a new kind of optimizer for %r, whose state starts afresh.",
                    self.config.name,
                    segment.name,
                )

    def _set_room(self, rows: int) -> None:
        header = self.header
        self.index.reserve(rows)
        self._meta.reserve(rows * 8 * layout.META_COLUMNS)
        self._weights.reserve(rows * 4 * self.config.dim)
        self._state.reserve(rows * 4 * int(header["state_dim"]))
        header["meta_at"], header["weights_at"] = self._meta.address, self._weights.address
        header["state_at"], header["room"] = self._state.address, rows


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
