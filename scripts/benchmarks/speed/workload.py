"""The step that is timed, and our side of it."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

import monolith_torch as mt
from monolith_torch.data.sampling import scramble
from scripts.benchmarks.speed.timing import seconds_of

ADAGRAD = {"lr": 0.05, "eps": 0.01}


@dataclass(frozen=True)
class Workload:
    """`rows` in all, shared evenly by the tables. A batch is row numbers, as [tables, batch * bag]."""

    rows: int
    skewed: bool
    tables: int = 26
    batch: int = 4096
    dim: int = 16
    bag: int = 1
    by_feature: bool = False  # each feature's vectors are a tensor, with a gradient of its own

    @property
    def table_rows(self) -> int:
        return self.rows // self.tables

    @property
    def ids(self) -> int:
        return self.tables * self.batch * self.bag

    @cached_property
    def names(self) -> list[str]:
        return [f"f{number}" for number in range(self.tables)]

    @cached_property
    def gradient(self) -> torch.Tensor:
        return torch.randn(self.batch, self.tables * self.dim, generator=torch.Generator().manual_seed(0))

    @cached_property
    def feature_gradients(self) -> list[torch.Tensor]:
        return [each.contiguous() for each in self.gradient.split(self.dim, dim=1)]

    def first_weights(self) -> torch.Tensor:
        return torch.rand(self.table_rows, self.dim, generator=torch.Generator().manual_seed(1))

    def rounds(self, count: int, steps: int) -> Iterator[np.ndarray]:
        """Batches that never repeat. Skewed row numbers are log-uniform."""
        random = np.random.default_rng(0)
        for _ in range(count):
            chances = random.random((steps, self.tables, self.batch * self.bag))
            yield (self.table_rows**chances - 1 if self.skewed else self.table_rows * chances).astype(
                np.int64
            )


def raw_ids(numbers: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(scramble(numbers.ravel(), 0)).view(numbers.shape)


class Contestant(abc.ABC):
    """Called with some batches, it returns the seconds of a step. Its inputs are made beforehand."""

    threads = 1

    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    def __call__(self, batches: np.ndarray) -> float:
        torch.set_num_threads(self.threads)
        return float(np.mean([seconds_of(self.step, self.input(numbers)) for numbers in batches]))

    def step(self, given: Any) -> None:
        if self.workload.by_feature:
            torch.autograd.backward(self.look_up_features(given), self.workload.feature_gradients)
        else:
            self.look_up(given).backward(self.workload.gradient)

    def look_up_features(self, given: Any) -> Sequence[torch.Tensor]:
        """As TorchRec's `KeyedTensor` gives them."""
        return self.look_up(given).split(self.workload.dim, dim=1)

    def vectors(self, numbers: np.ndarray) -> torch.Tensor:
        return self.look_up(self.input(numbers)).detach()

    @abc.abstractmethod
    def input(self, numbers: np.ndarray) -> Any: ...

    @abc.abstractmethod
    def look_up(self, given: Any) -> torch.Tensor:
        """[batch, tables * dim]"""


class Ours(Contestant):
    def __init__(self, workload: Workload, threads: int = 1, filled: bool = True, **options: Any) -> None:
        super().__init__(workload)
        self.threads = threads
        torch.set_num_threads(threads)
        self.tables = mt.DynamicEmbeddingCollection(
            [mt.TableConfig(n, workload.dim, **options) for n in workload.names]
        )
        self.optimizer = mt.optim.Adagrad(mt.sparse_parameters(self.tables), **ADAGRAD)
        if filled:
            self._fill()

    def _fill(self) -> None:
        ids, weights = raw_ids(np.arange(self.workload.table_rows)), self.workload.first_weights()
        for name in self.workload.names:
            self.tables[name].assign(ids, weights)
        # A step of zeros changes nothing, and leaves the optimizer's state in memory, as the peers' is.
        for some in ids.split(self.workload.batch):
            vectors = self.tables(dict.fromkeys(self.workload.names, some)).stack()
            vectors.backward(torch.zeros_like(vectors))
            self.optimizer.step()
            self.optimizer.zero_grad()

    def input(self, numbers: np.ndarray) -> Any:
        offsets = torch.arange(self.workload.batch + 1) * self.workload.bag
        features = [ids if self.workload.bag == 1 else mt.Bags(ids, offsets) for ids in raw_ids(numbers)]
        return dict(zip(self.workload.names, features, strict=True))

    def look_up(self, given: Any) -> torch.Tensor:
        return self.tables(given).concat()

    def look_up_features(self, given: Any) -> Sequence[torch.Tensor]:
        vectors = self.tables(given)
        return [vectors[name] for name in self.workload.names]

    def step(self, given: Any) -> None:
        super().step(given)
        self.optimizer.step()
        self.optimizer.zero_grad()
