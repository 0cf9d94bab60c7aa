"""The interface that a trainer reads from: examples in chunks, with a resumable position."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import pyarrow as pa

if TYPE_CHECKING:
    from monolith_torch.features import Features

# For each file split or partition, how far it has been read. Keys never name a worker, so a position
# holds for any number of workers, and positions merge by taking the larger number.
Position = Mapping[str, int]
Skipped = tuple[str, int, int]  # a partition, and where a stretch of its offsets starts and stops
# A number, or a function of the examples that this read has given so far.
BatchSize = int | Callable[[int], int]


def size_after(batch_size: BatchSize, examples: int) -> int:
    return batch_size(examples) if callable(batch_size) else batch_size


@dataclass(frozen=True)
class Share:
    """The part of a source that one of several workers reads.

    Args:
        index: The number of this worker, from 0.
        count: The number of workers.
    """

    index: int = 0
    count: int = 1


@dataclass(frozen=True)
class Chunk:
    """The examples of one training step. An idle stream yields empty chunks, so its reader never blocks long.

    Args:
        examples: The examples, as `Features.encode` returns them.
        position: The position after this chunk, for the splits or partitions that it advances.
        lag: For a stream, the number of records that are still unread.
    """

    examples: pa.Table
    position: Position
    lag: int | None = None


class Source(Protocol):
    """A data set or a stream."""

    @property
    def features(self) -> "Features": ...

    @property
    def rows(self) -> int | None:
        """The number of examples, or None for a stream."""

    @property
    def fingerprint(self) -> str:
        """Differs between sources for which the same position would mean different examples."""

    def read(self, batch_size: BatchSize, position: Position, share: Share) -> Iterator[Chunk]:
        """The examples of `share` that lie past `position`, in chunks of at most `batch_size`."""

    def acknowledge(self, position: Position) -> None:
        """Called once a checkpoint holds `position`, possibly while another thread is reading."""
