"""A data set as tensors, for a user's own training loop."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from monolith_torch.data.chunking import check_batch_size

if TYPE_CHECKING:
    from monolith_torch.data.dataset import Dataset
    from monolith_torch.features.batch import Batch


class Batches:
    """An iterable of batches. Each `for` loop starts at the first, and `next` keeps its own position."""

    def __init__(self, data: "Dataset", batch_size: int) -> None:
        check_batch_size(batch_size)
        self._data, self.batch_size = data, batch_size
        self._rest: Iterator[Batch] | None = None

    def __len__(self) -> int:
        return -(-len(self._data) // self.batch_size)

    def __iter__(self) -> Iterator["Batch"]:
        from monolith_torch.features.batch import Batch

        for chunk in self._data.read(self.batch_size):
            yield Batch.from_arrow(self._data.features, chunk.examples)

    def __next__(self) -> "Batch":
        self._rest = self._rest or iter(self)
        return next(self._rest)
