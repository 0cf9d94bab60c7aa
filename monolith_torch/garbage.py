"""Making Python's cycle collector run less often while a stream is read."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Above what one batch of records allocates. Far higher, the Kafka client's cycles would pile up for hours.
COLLECTOR_THRESHOLD = 10_000


@contextmanager
def collected_rarely() -> Iterator[None]:
    """Raise the collector's threshold within the block, unless it is already higher or is 0."""
    before = gc.get_threshold()[0]
    if not 0 < before < COLLECTOR_THRESHOLD:
        yield
        return
    gc.set_threshold(COLLECTOR_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(before)
