"""Reading and hashing the next batches on a thread of their own, while the model works on this one."""

import queue
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from monolith_torch.data.source import Chunk, Position
from monolith_torch.features.batch import Batch
from monolith_torch.table.threads import work_alone

_DEPTH = 16
_SECONDS_BETWEEN_LOOKS = 2.0  # at `stop`, while a source stalls


@dataclass(frozen=True)
class PrefetchedBatch:
    """A chunk as tensors. `batch` is None if there is nothing to train on now, or ever (`is_end`)."""

    batch: Batch | None = None
    position: Position = field(default_factory=dict)
    lag: int | None = None
    is_end: bool = False


class Prefetcher:
    """Reads batches ahead on a thread. With `drain`, a stream ends once it has nothing unread.

    `prepare` is optional work on a batch that its step would otherwise do, with the same result.
    """

    def __init__(
        self,
        chunks: Iterator[Chunk],
        to_batch: Callable[[pa.Table], Batch],
        stop: threading.Event,
        prepare: Callable[[Batch], None],
        *,
        drain: bool,
    ) -> None:
        self._to_batch, self._stop, self._prepare = to_batch, stop, prepare
        self._queue: queue.Queue[PrefetchedBatch | BaseException] = queue.Queue(_DEPTH)
        self._closed = threading.Event()
        self._next: PrefetchedBatch | None = None
        self._reader = threading.Thread(target=self._read, args=(chunks, drain), daemon=True)
        self._reader.start()

    def take(self, patience: float | None = None) -> PrefetchedBatch:
        """The next batch, or an empty one after `patience` seconds or `stop`. The end marker repeats."""
        taken = self.peek(patience)
        if not taken.is_end:
            self._next = None
        return taken

    def peek(self, patience: float | None = 0) -> PrefetchedBatch:
        while self._next is None:
            try:
                item = self._queue.get(timeout=_SECONDS_BETWEEN_LOOKS if patience is None else patience)
            except queue.Empty:
                if patience is None and not self._stop.is_set():
                    continue
                return PrefetchedBatch()
            if isinstance(item, BaseException):
                raise item
            self._next = item
        return self._next

    def close(self) -> None:
        self._closed.set()
        while not self._queue.empty():
            self._queue.get()
        # A source that hangs on the network must not hold up the last snapshot.
        self._reader.join(timeout=5)

    def _read(self, chunks: Iterator[Chunk], drain: bool) -> None:
        work_alone()
        try:
            for chunk in chunks:
                if self._closed.is_set():
                    break
                batch = self._to_batch(chunk.examples) if len(chunk.examples) else None
                # Only while this thread is ahead, so that the work goes to whichever has time for it.
                if batch is not None and self._queue.qsize() >= _DEPTH // 2:
                    self._prepare(batch)
                self._queue.put(PrefetchedBatch(batch, dict(chunk.position), chunk.lag))
                if drain and chunk.lag == 0:
                    break
            if isinstance(chunks, Generator):
                chunks.close()
            self._queue.put(PrefetchedBatch(is_end=True, lag=0))
        except BaseException as error:
            self._queue.put(error)
