"""A synthetic file in the format of Criteo's train.txt, whose real rows may not be redistributed."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from monolith_torch.data.sampling import scramble

COUNTS = 13
# About as many values as each column of the real file has.
CATEGORIES = (
    1500, 600, 10_000_000, 2_200_000, 300, 24, 12_500, 600, 3, 93_000, 5700, 8_400_000, 3200,
    27, 15_000, 5_500_000, 10, 5700, 2200, 4, 7_000_000, 18, 15, 290_000, 100, 140_000,
)  # fmt: skip
_BLOCK = 100_000
_MISSING = 0.1


def write_criteo_file(path: Path, rows: int) -> None:
    """Values are log-uniform, a tenth are missing, and a click depends on every category."""
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, rows, _BLOCK):
            options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
            csv.write_csv(_block(random, min(_BLOCK, rows - start)), file, options)


def _block(random: np.random.Generator, rows: int) -> pa.Table:
    def draw(values: int) -> tuple[np.ndarray, np.ndarray]:
        return ((values + 1) ** random.random(rows)).astype(np.int64), random.random(rows) < _MISSING

    columns = [pa.array(counts, mask=missing) for counts, missing in map(draw, [1000] * COUNTS)]
    logits = np.full(rows, -1.0)
    for seed, (numbers, missing) in enumerate(map(draw, CATEGORIES)):
        hashes = scramble(numbers, seed).astype(np.int32)
        logits += hashes / 2**32 * ~missing
        digits = np.frombuffer(hashes.tobytes().hex().encode(), "S8")
        columns.append(pa.array(digits, pa.string(), mask=missing))
    clicks = (logits + random.logistic(size=rows) > 0).astype(np.int8)
    return pa.table([clicks, *columns], [str(number) for number in range(1 + len(columns))])
