"""A table as three raw arrays, which ONNX reads as external data and any program can read as they are."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from monolith_torch.errors import InputError
from monolith_torch.export.onnx.inputs import NO_ID
from monolith_torch.export.table_vectors import read_rows
from monolith_torch.export.wanted import in_parts
from monolith_torch.nn.rows import Rows

TABLE_FILE = re.compile(r"\d+\.(ids|rows|starts)\.bin")
# Random ids fill no bucket beyond this. Ids in steps that share a factor with the number of buckets do.
_FULLEST_BUCKET, _TRIES = 16, 32


@dataclass(frozen=True)
class TableFiles:
    """A static hash table. An id is among the `window` ids from `starts[id mod buckets]` on, or has no row.

    The `ids` and their `rows` lie in the order of their buckets. After the first `count` come `window` more,
    which are `NO_ID` and zeros, so that no search runs off the end.
    """

    stem: str
    count: int
    dim: int
    buckets: int
    window: int

    @property
    def arrays(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The type and the shape of each."""
        length = self.count + self.window
        return {
            "ids": ("<i8", (length,)),
            "rows": ("<f4", (length, self.dim)),
            "starts": ("<i8", (self.buckets,)),
        }

    def path(self, array: str) -> str:
        return f"{self.stem}.{array}.bin"


def write_table(rows: Rows, name: str, folder: Path, stem: str) -> TableFiles:
    config = rows.configs[name]
    if config.hashing:
        raise InputError(
            f"the table {name!r} has hashing={config.hashing}, which ONNX export does not support"
        )
    ids = np.sort(rows.store.ids(rows.keys[name]))
    ids = ids[ids != config.padding_idx]
    if len(ids) and ids[0] == NO_ID:
        raise InputError(f"the table {name!r} has the id {NO_ID}, which stands for no id in an ONNX export")
    sizes = _bucket_sizes(ids)
    files = TableFiles(stem, len(ids), config.dim, len(sizes), int(sizes.max(initial=1)))
    ids = ids[np.argsort(ids % len(sizes), kind="stable")]
    np.append(ids, np.full(files.window, NO_ID)).astype("<i8").tofile(folder / files.path("ids"))
    (sizes.cumsum() - sizes).astype("<i8").tofile(folder / files.path("starts"))
    with (folder / files.path("rows")).open("wb") as file:
        for part in in_parts(ids):
            file.write(read_rows(rows, name, part)[0].astype("<f4").tobytes())
        file.write(bytes(4 * config.dim * files.window))
    return files


def _bucket_sizes(ids: np.ndarray) -> np.ndarray:
    best = None
    for buckets in range(len(ids) | 1, len(ids) + 2 * _TRIES, 2):
        sizes = np.bincount(ids % buckets, minlength=buckets)
        best = sizes if best is None or sizes.max() < best.max() else best
        if best.max() <= _FULLEST_BUCKET:
            break
    assert best is not None
    return best
