"""One step (lookup, backward, Adagrad) in each peer, on the same rows and from the same weights."""

from typing import Any

import numba
import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules import mc_modules

from monolith_torch.kernels.intrinsics.memory import AHEAD, prefetch_row
from monolith_torch.kernels.intrinsics.simd import SIMD_WIDTH, load, store
from scripts.benchmarks.speed.workload import ADAGRAD, Contestant, Workload, raw_ids


class Fbgemm(Contestant):
    """Fused tables, handed row numbers and spared their bounds check."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.tables = fused_tables([workload.table_rows] * workload.tables, workload.dim, **ADAGRAD)
        weights = workload.first_weights()
        for table in self.tables.split_embedding_weights():
            table.copy_(weights)

    def input(self, numbers: np.ndarray) -> Any:
        return torch.from_numpy(numbers.ravel()), torch.arange(0, numbers.size + 1, self.workload.bag)

    def look_up(self, given: Any) -> torch.Tensor:
        return self.tables(*given)


def fused_tables(sizes: list[int], dim: int, lr: float, eps: float) -> torch.nn.Module:
    return fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(size, dim, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU) for size in sizes],
        optimizer=fbgemm.OptimType.EXACT_ADAGRAD,
        learning_rate=lr,
        eps=eps,
        bounds_check_mode=fbgemm.BoundsCheckMode.NONE,
    )


class SparseEmbedding(Contestant):
    """A sparse `nn.Embedding` for each feature, handed row numbers."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        weights = workload.first_weights()
        self.tables = torch.nn.ModuleList(
            torch.nn.Embedding.from_pretrained(weights.clone(), freeze=False, sparse=True)
            for _ in workload.names
        )
        self.optimizer = torch.optim.Adagrad(self.tables.parameters(), **ADAGRAD)
        torch.sparse.check_sparse_tensor_invariants.disable()

    def input(self, numbers: np.ndarray) -> Any:
        return torch.from_numpy(numbers).unbind()

    def look_up(self, given: Any) -> torch.Tensor:
        return torch.cat([table(numbers) for table, numbers in zip(self.tables, given, strict=True)], dim=1)

    def step(self, given: Any) -> None:
        super().step(given)
        self.optimizer.step()
        self.optimizer.zero_grad()


class ManagedCollisions(Fbgemm):
    """TorchRec's MCH, with room for every id, in front of FBGEMM's tables. It admits ids every `interval`."""

    def __init__(self, workload: Workload, interval: int) -> None:
        super().__init__(workload)
        size, modules = workload.table_rows + 1, {}  # the last slot is for ids that it does not know
        ids, rows = torch.cat([raw_ids(np.arange(size - 1)), torch.tensor([2**63 - 1])]).sort()
        for name in workload.names:
            policy = mc_modules.LFU_EvictionPolicy()
            modules[name] = mc_modules.MCHManagedCollisionModule(size, torch.device("cpu"), policy, interval)
            filled = {
                "_mch_sorted_raw_ids": ids,
                "_mch_remapped_ids_mapping": rows,
                "_mch_counts": rows * 0 + 1,
            }
            modules[name].load_state_dict(filled, strict=False)
        configs = [EmbeddingBagConfig(size, workload.dim, name, feature_names=[name]) for name in modules]
        self.remap = mc_modules.ManagedCollisionCollection(modules, configs)

    def input(self, numbers: np.ndarray) -> Any:
        offsets = super().input(numbers)[1]
        ids = raw_ids(numbers).view(-1)
        return KeyedJaggedTensor(self.workload.names, ids, lengths=offsets.diff(), offsets=offsets).sync()

    def look_up(self, given: Any) -> torch.Tensor:
        return self.tables(self.remap(given).values(), given.offsets())


class GatherAndScatter(Contestant):
    """No hashing, optimizer or autograd: only the bytes that a step must move, prefetched, on huge pages."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.weights, self.state = (_aligned_ones(workload.rows, workload.dim) for _ in range(2))
        self.out = _aligned_ones(workload.ids, workload.dim)

    def input(self, numbers: np.ndarray) -> Any:
        return (numbers.T + np.arange(self.workload.tables) * self.workload.table_rows).ravel()

    def look_up(self, given: Any) -> torch.Tensor:
        _gather(self.weights, given, self.out)
        return torch.from_numpy(self.out)

    def step(self, given: Any) -> None:
        self.look_up(given)
        _scatter(self.weights, self.state, given, self.workload.gradient.numpy().reshape(self.out.shape))


def _aligned_ones(rows: int, dim: int) -> np.ndarray:
    flat = np.ones(rows * dim + 16, np.float32)
    return flat[-flat.ctypes.data % 64 // 4 :][: rows * dim].reshape(rows, dim)


@numba.njit(_nrt=False)
def _gather(weights: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for position in range(len(rows)):
        prefetch_row(weights, rows[min(position + 2 * AHEAD, len(rows) - 1)])
        for start in range(0, out.shape[1], SIMD_WIDTH):
            store(out[position], start, load(weights[rows[position]], start))


@numba.njit(_nrt=False)
def _scatter(weights: np.ndarray, state: np.ndarray, rows: np.ndarray, gradients: np.ndarray) -> None:
    for position in range(len(rows)):
        for matrix in (weights, state):
            prefetch_row(matrix, rows[min(position + AHEAD, len(rows) - 1)])
            row = matrix[rows[position]]
            for start in range(0, len(row), SIMD_WIDTH):
                store(row, start, load(row, start) + load(gradients[position], start))
