"""A list of ids for each row, as two NumPy arrays."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

ID_LISTS = pa.large_list(pa.int64())


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def one_array(column: pa.ChunkedArray) -> pa.Array:
    """Return a column as one array, which is a copy only if it has several chunks."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


@dataclass(frozen=True, eq=False)
class Ragged:
    """A list of ids for each row, as NumPy arrays. Row `i` has `ids[offsets[i] : offsets[i + 1]]`.

    `IdSpec.encode` returns one. `len(ragged)` is the number of rows.

    Args:
        ids: The ids of all the rows, concatenated, as int64 of shape `[total]`.
        offsets: Where each row starts in `ids`, followed by `total`, as int64 of shape `[rows + 1]`.
        positions: For a sequence, the distance of each id from the end of its row, as int64 of shape
            `[total]`. Empty items count.
    """

    ids: np.ndarray
    offsets: np.ndarray
    positions: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @classmethod
    def where(cls, present: np.ndarray, ids: np.ndarray) -> "Ragged":
        """Make a `Ragged` with at most one id in each row.

        Args:
            present: A boolean array of shape `[rows]` that is true where the row has an id.
            ids: The id of each row, of shape `[rows]`. It is cast to int64, and ignored where not `present`.

        Returns:
            One id for each row where `present` is true, and none for the others.
        """
        return cls(ids[present].astype(np.int64, copy=False), offsets_of(present))

    @classmethod
    def from_arrow(cls, column: pa.ChunkedArray) -> "Ragged":
        """View an id column of encoded examples, without copying the ids."""
        lists = one_array(column)
        offsets = lists.offsets.to_numpy() if len(lists) else np.zeros(1, np.int64)
        return cls(lists.values.to_numpy()[offsets[0] : offsets[-1]], offsets - offsets[0])

    def to_arrow(self) -> pa.Array:
        ids, offsets = (
            pa.py_buffer(np.ascontiguousarray(part, np.int64)) for part in (self.ids, self.offsets)
        )
        values = pa.Array.from_buffers(pa.int64(), len(self.ids), [None, ids])
        return pa.Array.from_buffers(ID_LISTS, len(self), [None, offsets], children=[values])

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def rows(self) -> np.ndarray:
        """The index of the row that each id belongs to."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def has_gaps(self) -> bool:
        return self.positions is not None and not np.array_equal(self.positions, self._counted_back())

    def with_positions(self) -> "Ragged":
        """Return it with `positions`. If it has none, the ids are taken to be consecutive."""
        return self if self.positions is not None else Ragged(self.ids, self.offsets, self._counted_back())

    def without(self, padding: int) -> "Ragged":
        """Drop the id `padding`. It leaves a gap in the positions, except after a row's last real id."""
        positions, is_real = self.with_positions().positions, self.ids != padding
        assert positions is not None
        offsets, kept = offsets_of(is_real)[self.offsets], np.flatnonzero(is_real)
        lengths = np.diff(offsets)
        after = self.offsets[1:][lengths > 0] - 1 - kept[offsets[1:][lengths > 0] - 1]
        return Ragged(self.ids[kept], offsets, positions[kept] - np.repeat(after, lengths[lengths > 0]))

    def merged(self, groups: np.ndarray) -> "Ragged":
        """Join the rows from `groups[i]` up to `groups[i + 1]` into row `i`."""
        return Ragged(self.ids, self.offsets[groups], self.positions)

    def split(self, rows: int) -> list["Ragged"]:
        """Split it into consecutive parts of `rows` rows each, without positions."""
        starts = self.offsets[::rows]
        offsets = np.empty((len(starts) - 1, rows + 1), np.int64)
        offsets[:, 0] = 0
        np.subtract(self.offsets[1:].reshape(-1, rows), starts[:-1, None], out=offsets[:, 1:])
        return [Ragged(self.ids[start:][: own[-1]], own) for start, own in zip(starts, offsets, strict=False)]

    def firsts(self, missing: int) -> np.ndarray:
        """Return the first id of each row, or `missing` for an empty row."""
        return np.where(self.lengths > 0, np.append(self.ids, missing)[self.offsets[:-1]], missing)

    def take(self, rows: np.ndarray) -> "Ragged":
        return self.spans(self.offsets[rows], self.lengths[rows])

    def spans(self, starts: np.ndarray, lengths: np.ndarray) -> "Ragged":
        """Row `i` gets `ids[starts[i] : starts[i] + lengths[i]]`."""
        offsets = offsets_of(lengths)
        places = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return Ragged(self.ids[places], offsets, None if self.positions is None else self.positions[places])

    def _counted_back(self) -> np.ndarray:
        return np.repeat(self.offsets[1:] - 1, self.lengths) - np.arange(len(self.ids))
