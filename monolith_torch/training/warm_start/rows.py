"""The old run's rows, for the tables that the new model keeps."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from monolith_torch.kernels import updates
from monolith_torch.table.change import STATE_DROPPED, Change, ShardState
from monolith_torch.table.config import TableConfig
from monolith_torch.table.memory.blobs import Blobs

Record = Change | ShardState


@dataclasses.dataclass(frozen=True)
class KeptTable:
    """An old table to copy.

    `key` is its name in the new store, and `columns` has each segment's old column numbers, with -1 for an
    added column.
    """

    key: str
    old: TableConfig
    columns: list[np.ndarray]
    repack: Callable[[Blobs], Blobs] = lambda blobs: blobs

    def weights(self, rows: np.ndarray) -> np.ndarray:
        starts = np.cumsum([0, *(segment.dim for segment in self.old.segments)])
        return _taken(rows, [_shifted(own, start) for own, start in zip(self.columns, starts, strict=False)])

    def state(self, state: np.ndarray, rules: Iterable[int]) -> np.ndarray:
        parts, start = [], 0
        for own, segment, rule in zip(self.columns, self.old.segments, rules, strict=True):
            vectors, scalars = updates.STATE_SIZES[rule]
            # The state of a whole segment comes first under Adam, and last under the other rules.
            leading = scalars if rule in (updates.ADAM, updates.AMSGRAD) else 0
            parts.append(start + np.arange(leading))
            parts += [_shifted(own, start + leading + each * segment.dim) for each in range(vectors)]
            start += vectors * segment.dim + scalars
            parts.append(np.arange(start - scalars + leading, start))
        return _taken(state, parts)


def carried(records: Iterable[Record], tables: Mapping[str, KeptTable]) -> Iterator[Record]:
    """Convert the old records to the new tables. `tables` is keyed by the names in the old store."""
    for item in records:
        if (table := tables.get(item.table)) is None:
            continue
        if isinstance(item, Change):
            assert item.state is not None and item.rules is not None
            # A run that was saved from `mt.load` has no state, and begins it here.
            rules = tuple(updates.SGD if rule == STATE_DROPPED else rule for rule in item.rules)
            weights, state = table.weights(item.weights), table.state(item.state, rules)
            item = dataclasses.replace(
                item, weights=weights, state=state, rules=rules, blobs=item.blobs and table.repack(item.blobs)
            )
        yield dataclasses.replace(item, table=table.key)


def _shifted(columns: np.ndarray, by: int) -> np.ndarray:
    return np.where(columns < 0, -1, columns + by)


def _taken(array: np.ndarray, parts: list[np.ndarray]) -> np.ndarray:
    """These columns, and zeros for -1."""
    columns = np.concatenate(parts)
    if np.array_equal(columns, np.arange(array.shape[1])):
        return array
    return np.pad(array, ((0, 0), (0, 1))).take(columns, axis=1)
