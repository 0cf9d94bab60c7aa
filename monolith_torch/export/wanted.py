"""Which ids to export, and how the user spells them: from an input file, or from a catalogue."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from monolith_torch.data.formats.listing import list_files
from monolith_torch.data.inputs import has_column, read_inputs
from monolith_torch.features import Features
from monolith_torch.features.columns.tabulation import tabulate
from monolith_torch.features.columns.values import plain
from monolith_torch.features.ragged import one_array
from monolith_torch.io import Location, StoragePath
from monolith_torch.nn.retrieval.catalogue import Catalogue
from monolith_torch.nn.retrieval.packing import lengths_in
from monolith_torch.table.memory.cuckoo_map import CuckooMap

_IDS_AT_ONCE = 1 << 16


class NamedVectors(NamedTuple):
    """`keys` has the columns that name each of the `vectors`."""

    keys: pa.Table
    vectors: np.ndarray
    are_known: np.ndarray


@dataclass(frozen=True)
class InputRows:
    """A file, or columns in memory. `kind` is that of the data that the model was trained on."""

    source: Any
    kind: str
    options: Mapping[str, Any]

    @property
    def _is_file(self) -> bool:
        return isinstance(self.source, str | os.PathLike)

    def includes(self, file: Location) -> bool:
        files = list_files(self.source) if self._is_file else []
        return StoragePath(file).url in (each.location.url for each in files)

    def has(self, column: str, features: Features) -> bool:
        if self._is_file:
            return has_column(self.source, column, features, kind=self.kind, **self.options)
        return column in tabulate(self.source, [column], (), features.delimiters).column_names

    def blocks(self, features: Features) -> Iterator[tuple[pa.Table, pa.Table]]:
        """The raw columns that `features` need, and their encoding."""
        if self._is_file:
            read = read_inputs(self.source, features, kind=self.kind, **self.options)
            blocks: Any = ((raw, encoded) for _, raw, encoded in read)
        else:
            blocks = [(raw := features.tabulate(self.source), features.encode(raw, labelled=False))]
        for raw, encoded in blocks:
            raw = pa.table({name: plain(one_array(raw[name])) for name in features.columns})
            for start in range(0, len(raw), _IDS_AT_ONCE):
                yield raw.slice(start, _IDS_AT_ONCE), encoded.slice(start, _IDS_AT_ONCE)


class FirstSeen:
    """Finds the first occurrence of each key in a stream of arrays."""

    def __init__(self) -> None:
        self._seen = CuckooMap()

    def places_in(self, keys: np.ndarray) -> np.ndarray:
        distinct, firsts = np.unique(keys, return_index=True)
        is_new = self._seen.find(distinct) < 0
        self._seen.insert(distinct[is_new], len(self._seen) + np.arange(is_new.sum()))
        return np.sort(firsts[is_new])


def in_parts(ids: np.ndarray, size: int = _IDS_AT_ONCE) -> Iterator[np.ndarray]:
    return (ids[start : start + size] for start in range(0, len(ids), size))


def catalogue_items(catalogue: Catalogue) -> Iterator[tuple[pa.Array, np.ndarray]]:
    """The spelling and the id of each item. As in `recommend`, they are integers only if all are."""
    everything, column = np.sort(catalogue.ids()), catalogue.id_column
    kind = pa.int64()
    for ids in in_parts(everything):
        if lengths_in(spelled := catalogue.kept(ids)[column]).any() and kind != pa.large_binary():
            try:
                kind = spelled.cast(pa.large_string()).type
            except pa.ArrowInvalid:  # ids that are not UTF-8 stay bytes
                kind = pa.large_binary()
    for ids in in_parts(everything):
        yield pa.array(ids) if kind == pa.int64() else catalogue.raw(ids)[column].cast(kind), ids
