"""A stream with no broker, and the faults that can befall one."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.data import Dataset
from monolith_torch.data.source import BatchSize, Chunk, Position, Share, Skipped, size_after
from monolith_torch.features import Features


def _with(rows: pa.Table, name: str, values: pa.Array) -> pa.Table:
    return rows.set_column(rows.column_names.index(name), name, values.cast(rows[name].type))


FAULTS = {
    "flipped labels": lambda rows: _with(rows, "click", pc.subtract(1, rows["click"])),
    "all-zero labels": lambda rows: _with(rows, "click", pc.multiply(0, rows["click"])),
    "a missing id": lambda rows: _with(rows, "item_id", pa.nulls(len(rows))),
    "a missing number": lambda rows: _with(rows, "price", pa.nulls(len(rows))),
}


def raw_rows(data: Dataset) -> pa.Table:
    return pa.concat_tables(data.raw()).combine_chunks()


class Played:
    """Raw rows, dealt in turn into a partition for each worker. No batch has more than `most`."""

    rows, fingerprint = None, "played"

    def __init__(self, features: Features, *parts: pa.Table, most: int = 10**9) -> None:
        self.features, self._most = features, most
        self._examples = features.encode(pa.concat_tables(parts).combine_chunks())
        self.skipped: Sequence[Skipped] = ()

    def skip(self, stretches: Sequence[Skipped]) -> None:
        self.skipped = stretches

    def read(self, batch_size: BatchSize, position: Position, share: Share) -> Iterator[Chunk]:
        name, own = (
            f"partition {share.index}",
            self._examples.take(np.arange(share.index, len(self._examples), share.count)),
        )
        offsets = np.arange(first := position.get(name, 0), len(own))
        for key, start, stop in self.skipped:
            offsets = offsets[(offsets < start) | (offsets >= stop)] if key == name else offsets
        while len(offsets):
            taken, offsets = np.split(
                offsets, [min(size_after(batch_size, len(own) - first - len(offsets)), self._most)]
            )
            is_whole = taken[-1] - taken[0] < len(taken)
            examples = own.slice(taken[0], len(taken)) if is_whole else own.take(taken)
            yield Chunk(examples, {name: int(taken[-1]) + 1}, len(offsets) + 1)
        while True:
            yield Chunk(own.slice(0, 0), {name: len(own)}, 0)

    def acknowledge(self, position: Position) -> None:
        """It has no group."""
