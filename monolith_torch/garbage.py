"""Keeping Python's cycle collector away from a stream's records."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Above what one batch of records allocates. Far higher, the Kafka client's cycles would pile up for hours.
COLLECTOR_THRESHOLD = 10_000


@contextmanager
def collected_rarely() -> Iterator[None]:
    """A collector that is already rarer, or off, stays so."""
    before = gc.get_threshold()[0]
    if not 0 < before < COLLECTOR_THRESHOLD:
        yield
        return
    gc.set_threshold(COLLECTOR_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(before)
