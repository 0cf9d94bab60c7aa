"""Ctrl-C in a notebook or a script."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def interrupts_deferred(stop: threading.Event) -> Iterator[None]:
    """The first Ctrl-C sets `stop`, and is raised once the block ends: no step is left half done."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def on_interrupt(*_: Any) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stop.set()

    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        was_interrupted = signal.signal(signal.SIGINT, signal.default_int_handler) is not on_interrupt
        if was_interrupted:
            stop.clear()
    if was_interrupted:
        raise KeyboardInterrupt
