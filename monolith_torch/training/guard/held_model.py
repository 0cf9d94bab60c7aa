"""Loading the held version, and comparing it with the model that continues to train."""

import copy
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn

from monolith_torch.checkpoint.saved_model import load_dense, original
from monolith_torch.checkpoint.versions.rows import ReplicaStore
from monolith_torch.checkpoint.versions.stored import StoredVersion
from monolith_torch.errors import InputError, first_line
from monolith_torch.kernels.dense.watching import RECORDS
from monolith_torch.nn.model_tables import attach
from monolith_torch.table.change import Shard
from monolith_torch.training.guard.instruments import LabelInstrument
from monolith_torch.training.guard.monitor import StepSums
from monolith_torch.training.run_state import RunState

logger = logging.getLogger(__name__)

ENOUGH_RECORDS = 16_384
_MEMORY_SHARE = 0.5  # of what is free, for the copies of all workers
_LOSS_PER_AUC = 2  # the relative change in loss that counts as much as a unit of AUC


def copy_at(state: RunState, stored: StoredVersion) -> nn.Module | None:
    """The trainer's model with the weights of a version, and no optimizer state. Every worker calls this."""
    model = None
    try:
        tables = state.store.stats(list(state.store.configs))
        size = sum(own["rows"] * (4 * state.store.configs[name].dim + 20) for name, own in tables.items())
        if size * state.workers.size > _MEMORY_SHARE * psutil.virtual_memory().available:
            raise MemoryError(f"its rows take {size / 2**30:.1f} GiB in each worker")
        with _Detaching():
            model = copy.deepcopy(original(state.model), {id(state.store): ReplicaStore()}).eval()
        attach(model, stored.rows(Shard()), move_rows=False)
        load_dense(model, stored.read("dense"))
    except (InputError, MemoryError, OSError, RuntimeError, TypeError) as error:
        logger.error(
            "The trainer cannot load version %d to compare with: %s.", stored.last.version, first_line(error)
        )
        model = None
    return model if all(state.workers.gather(model is not None)) else None


class _Detaching(torch.overrides.TorchFunctionMode):
    """Lets `deepcopy` copy a module that keeps a non-leaf tensor from its last step."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


class HeldModelComparison:
    """Both models' scores of the same examples, each before the new model had trained on them."""

    def __init__(self, labels: Sequence[LabelInstrument]) -> None:
        self._labels, self.records = labels, 0.0
        self._sums = [np.zeros((2, each.width)) for each in labels]

    def add(self, new: StepSums, held: StepSums) -> None:
        self.records += new.sums[-1][:, RECORDS].sum()
        for own, *pair in zip(self._sums, new.sums, held.sums, strict=False):
            own += np.sum(pair, axis=1)

    def is_passed(self, slack: float = 0) -> bool:
        """Whether the new model is at most `slack` worse in AUC, and likewise in loss.

        Labels are averaged.
        """
        with np.errstate(all="ignore"):
            pairs = list(zip(self._labels, self._sums, strict=True))
            losses = np.array([np.log(np.divide(*each.losses(sums))) for each, sums in pairs])
            aucs = np.array([np.subtract(*each.aucs(sums)) for each, sums in pairs])
        return _mean(losses) <= slack * _LOSS_PER_AUC and _mean(aucs) >= -slack


def _mean(values: np.ndarray) -> float:
    return float(np.nansum(values) / max(np.count_nonzero(~np.isnan(values)), 1))
