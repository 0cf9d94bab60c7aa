"""Choosing the number of PyTorch threads from the work in a step and the available cores."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from monolith_torch.checkpoint.saved_model import original
from monolith_torch.cores import available_cores
from monolith_torch.features import Features
from monolith_torch.models.retrieval.base import RetrievalModel
from monolith_torch.nn.model_tables import dense_parameters
from monolith_torch.table.threads import without_spinning
from monolith_torch.training.pace.batch_sizes import BASE_SIZE

# In multiplications of a forward pass. Less work does not repay waking a thread about 50 times a step.
_WORK_FOR_A_THREAD = 1 << 25
_WORK_OF_AN_ID = 1000


class Threads:
    """The number depends on the model, the batch size and the cores, and never on a timing.

    It changes the last digits of sums, and a run must be reproducible.
    """

    def __init__(self, given: int | None, model: nn.Module) -> None:
        self._given = given
        self._weights = sum(parameter.numel() for parameter in dense_parameters(model))
        if isinstance(towers := original(model), RetrievalModel):
            self._weights += (towers.negatives + BASE_SIZE) * towers.item_dims[towers.sides.item]

    @contextmanager
    def fitted(self, features: Features) -> Iterator[Callable[[int], None]]:
        """Yield a function to call with each batch size. PyTorch's setting is restored on exit."""
        before = current = torch.get_num_threads()
        given = self._given or (before if "OMP_NUM_THREADS" in os.environ else None)
        # The weights may be applied to each position of a sequence.
        work = self._weights * max(features.sequences.values(), default=1)
        work += _WORK_OF_AN_ID * sum(features.sequences.get(name, 1) for name in features.id_names)
        last_size = 0

        def fit(size: int) -> None:
            nonlocal current, last_size
            if size == last_size:
                return
            last_size, wanted = size, min(before, size * work // _WORK_FOR_A_THREAD)
            count = given or (min(wanted, available_cores()) if wanted > 1 else 1)
            waiting.close()
            if count > 1:
                waiting.enter_context(without_spinning())
            if count != current:
                torch.set_num_threads(current := count)

        with ExitStack() as waiting:
            try:
                yield fit
            finally:
                if before != current == torch.get_num_threads():  # unless the user has set it meanwhile
                    torch.set_num_threads(before)
