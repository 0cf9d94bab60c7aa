"""DeepFM from a file to a trained model, on both cores."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import csv
from torch.nn.functional import binary_cross_entropy_with_logits

import monolith_torch as mt
from monolith_torch.models.fast.precision import allowing_bfloat16
from scripts.benchmarks.speed.contestants import fused_tables
from scripts.benchmarks.speed.timing import OURS, Result
from scripts.benchmarks.speed.workload import ADAGRAD
from tests.criteo_file import CATEGORIES, COUNTS, write_criteo_file

BATCH = 4096
DIM = 16
HIDDEN = (256, 128)
DENSE_RATE = 0.001
FIRST_VALUE = 0.01  # one constant, so that both libraries start from the same rows
_SPARE = 4  # room for the first-order weight: FBGEMM's dimensions are multiples of 4
DENSE, TORCHREC = "its dense network alone", "TorchRec's FBGEMM tables"


@dataclass
class FoundRows:
    """What `DeepFM.embed` returns, from rows that were found elsewhere."""

    vector: torch.Tensor
    linear: torch.Tensor

    def stack(self, segment: str) -> torch.Tensor:
        return getattr(self, segment)

    def concat(self, segment: str) -> torch.Tensor:
        return self.stack(segment).flatten(1)


def batch_of(vector: Any, linear: Any, numbers: torch.Tensor, labels: torch.Tensor) -> mt.Batch:
    """With rows in place of its ids."""
    return mt.Batch(FoundRows(vector, linear), numbers, labels)


class DenseNetwork(mt.models.DeepFM):
    def embed(self, batch: Any) -> Any:
        return batch.ids, self.standardize(batch.numbers)


def train_dense_network(features: mt.Features, batches: Iterator[mt.Batch]) -> DenseNetwork:
    torch.manual_seed(0)
    model = DenseNetwork(features, DIM, hidden=HIDDEN)
    optimizer = torch.optim.Adam(mt.dense_parameters(model), DENSE_RATE, fused=True)
    for batch in batches:
        optimizer.zero_grad()
        (binary_cross_entropy_with_logits(model(batch), batch.labels, reduction="sum") / BATCH).backward()
        optimizer.step()
    return model


def ready_tensors(rows: int) -> Iterator[mt.Batch]:
    """Gradients still reach the vectors, as they must in any model that trains them."""
    shapes = (BATCH, len(CATEGORIES), DIM), (BATCH, len(CATEGORIES), 1), (BATCH, COUNTS), (BATCH, 1)
    ready = [[torch.rand(shape) / 10 for shape in shapes] for _ in range(4)]
    for vector, linear, *others in islice(cycle(ready), round(rows / BATCH)):
        yield batch_of(vector.detach().requires_grad_(), linear.detach().requires_grad_(), *others)


class VocabularyPipeline:
    """Arrow reads the file once, on all cores, and its vocabulary pass leaves row numbers in memory."""

    def __init__(self, path: Path) -> None:
        kinds = [pa.float32()] * (1 + COUNTS) + [pa.binary()] * len(CATEGORIES)
        types = {str(number): kind for number, kind in enumerate(kinds)}
        labels, *columns = csv.read_csv(
            path,
            csv.ReadOptions(column_names=list(types)),
            csv.ParseOptions(delimiter="\t"),
            csv.ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True),
        ).columns
        encoded = [column.dictionary_encode().combine_chunks() for column in columns[COUNTS:]]
        self.rows = np.stack([column.indices.fill_null(-1).to_numpy() for column in encoded])
        self.numbers = torch.from_numpy(np.stack([column.fill_null(0) for column in columns[:COUNTS]]))
        self.labels = torch.tensor(labels.to_numpy())
        self.tables = fused_tables([len(column.dictionary) for column in encoded], DIM + _SPARE, **ADAGRAD)
        for table in self.tables.split_embedding_weights():
            table[:] = torch.tensor([FIRST_VALUE] * DIM + [0] * _SPARE)

    def __iter__(self) -> Iterator[mt.Batch]:
        for start in range(0, len(self.labels), BATCH):
            own = slice(start, start + BATCH)
            present = self.rows[:, own] >= 0
            offsets = torch.from_numpy(np.concatenate([[0], present.cumsum()]))
            rows = self.tables(torch.from_numpy(self.rows[:, own][present]).long(), offsets)
            vector, linear, _ = rows.view(len(rows), len(CATEGORIES), -1).split([DIM, 1, _SPARE - 1], dim=2)
            yield batch_of(
                vector.contiguous(), linear, self.numbers[:, own].T.log1p(), self.labels[own, None]
            )


def train_ours(path: Path, mixed: bool) -> torch.nn.Module:
    torch.manual_seed(0)
    data = mt.data.criteo(path)
    table = {"init": "constant", "init_scale": FIRST_VALUE}
    model = mt.models.DeepFM(data.features, DIM, hidden=HIDDEN, table=table)
    optimizer = {"rows": ADAGRAD, "dense": {"lr": DENSE_RATE}}
    mt.Trainer(model, optimizer=optimizer, batch_size=BATCH, mixed_precision=mixed, progress=False).fit(data)
    return model


def race(path: Path, rows: int, tolerance: float, *, mixed: bool = True) -> dict[str, float]:
    """The seconds that each takes, once the two trained models are seen to agree."""
    data = mt.data.criteo(path)
    times = [time.perf_counter()]
    ours = train_ours(path, mixed)
    times.append(time.perf_counter())
    with allowing_bfloat16(mixed):  # the peers' best setting too
        train_dense_network(data.features, ready_tensors(rows))
        times.append(time.perf_counter())
        theirs = train_dense_network(data.features, iter(pipeline := VocabularyPipeline(path)))
    times.append(time.perf_counter())
    with torch.no_grad():
        first = mt.Batch.from_arrow(data.features, next(data.read(BATCH)).examples)
        difference = (ours(first).sigmoid() - theirs(next(iter(pipeline))).sigmoid()).abs().mean()
    assert difference < tolerance, f"the two models' predictions differ by {difference:.4f} on average"
    return dict(zip((OURS, DENSE, TORCHREC), np.diff(times).tolist(), strict=True))


def deepfm(scale: float) -> list[Result]:
    rows = int(5_000_000 * scale)
    with tempfile.TemporaryDirectory() as folder:
        # Rounding errors grow as training goes on, so a short run, which also warms up, is held to more.
        write_criteo_file(path := Path(folder, "train.txt"), 10 * BATCH)
        race(path, 10 * BATCH, tolerance=1e-4, mixed=False)
        race(path, 10 * BATCH, tolerance=0.02)
        write_criteo_file(path, rows)
        rounds = [race(path, rows, tolerance=0.02) for _ in range(3)]
    seconds = {name: [each[name] for each in rounds] for name in rounds[0]}
    work = "DeepFM 256-128 from a file of 5M rows"
    return [Result(work, seconds[OURS], peer, seconds[peer], rows, "examples") for peer in (TORCHREC, DENSE)]
