"""The engine for one machine. Tallies wait on disk, so memory does not grow with the data."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from monolith_torch.data import Dataset
from monolith_torch.encoding import counting
from monolith_torch.encoding.counting import Merged, Tally
from monolith_torch.encoding.index import FeatureIndex
from monolith_torch.encoding.samples import SampleWriter

_RANGES = 1024


@dataclass(frozen=True)
class _Spilled:
    """A tally on disk: its keys from byte `start`, and then its counts."""

    feature: int
    start: int
    cuts: np.ndarray

    def read(self, file: IO[bytes], first_range: int, end_range: int) -> Tally:
        first, end, total = (8 * int(self.cuts[place]) for place in (first_range, end_range, -1))
        keys, counts = (
            os.pread(file.fileno(), end - first, self.start + skip + first) for skip in (0, total)
        )
        return Tally(self.feature, np.frombuffer(keys, np.uint64), np.frombuffer(counts, np.int64))


class LocalEngine:
    def __init__(self, parts: Sequence[Dataset]) -> None:
        self._parts = parts

    def count(self, min_count: int) -> Iterator[Merged]:
        """Yield the merged ranges of keys, in increasing order."""
        with tempfile.TemporaryFile() as file:
            spilled, sizes = [], np.zeros(_RANGES + 1, np.int64)
            for tally in counting.tallies(self._parts):
                spilled.append(_Spilled(tally.feature, file.tell(), tally.cuts(_RANGES)))
                sizes += spilled[-1].cuts
                file.writelines([tally.keys.data, tally.counts.data])
            file.flush()
            first = 0
            while first < _RANGES:
                fits = int(np.searchsorted(sizes, sizes[first] + counting.KEYS_A_MERGE, side="right")) - 1
                end = max(first + 1, fits)
                pieces = (tally.read(file, first, end) for tally in spilled)
                yield counting.merge(pieces, len(self._parts[0].features.ids), min_count)
                first = end

    def write(self, writer: SampleWriter, index_file: Path) -> list[dict[str, int]]:
        index = FeatureIndex.open(index_file)
        return [writer.write(number, part, index) for number, part in enumerate(self._parts)]
