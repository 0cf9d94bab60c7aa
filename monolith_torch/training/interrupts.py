"""Ctrl-C and SIGTERM: they end a program at once, but for the stretches in which it has work to save."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass
class StopHandler:
    """A command's handler. It sets `stop` and, if `interrupts`, raises too. So does a second Ctrl-C."""

    stop: threading.Event
    interrupts: bool
    has_interrupted: bool = False

    def __call__(self, number: int = signal.SIGTERM, _: Any = None) -> None:
        is_repeated = self.stop.is_set() and number == signal.SIGINT
        self.stop.set()
        if self.interrupts or is_repeated:
            # Once only, or a cluster's next signal would cut the cleaning up short.
            self.interrupts, self.has_interrupted = False, True
            raise KeyboardInterrupt


@contextmanager
def interrupts_deferred(stop: threading.Event, has_stopped: Callable[[], bool]) -> Iterator[None]:
    """The first Ctrl-C sets `stop`, and is raised once the block ends: no step is left half done.

    A command's signal is raised only if the block has run to its end regardless. One that `has_stopped` is
    left to report and end by itself.
    """
    is_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if is_main else None
    if isinstance(handler, StopHandler) and handler.interrupts:
        handler.interrupts = False
        yield
        handler.interrupts = not has_stopped()
        if handler.stop.is_set():
            handler()
        return
    if handler is not signal.default_int_handler:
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
