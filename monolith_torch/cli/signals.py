"""Ending a long job cleanly."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from monolith_torch.training.interrupts import StopHandler

INTERRUPTED = 130

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SECONDS_TO_CLEAN_UP = 5.0


@contextmanager
def stop_on_signals() -> Iterator[threading.Event]:
    """An event that Ctrl-C and SIGTERM set. A second Ctrl-C interrupts as usual."""
    with _handled_by(handler := StopHandler(threading.Event(), interrupts=False)):
        yield handler.stop


@contextmanager
def interrupted_by_signals(stop: threading.Event) -> Iterator[None]:
    """Ctrl-C and SIGTERM raise KeyboardInterrupt, but while a trainer trains they only set `stop`."""
    handler = StopHandler(stop, interrupts=True)
    try:
        with _watched(handler), _handled_by(handler):
            if stop.is_set():
                handler()
            yield
    except Exception:
        if handler.has_interrupted:
            raise KeyboardInterrupt from None  # DuckDB and Arrow turn it into an error of their own
        raise


@contextmanager
def _handled_by(handler: StopHandler) -> Iterator[None]:
    earlier = {number: signal.signal(number, handler) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, each in earlier.items():
            if isinstance(each, StopHandler) and handler.stop.is_set():
                each.interrupts = False  # the command is ending already
                each.stop.set()
            signal.signal(number, each)


@contextmanager
def _watched(handler: StopHandler) -> Iterator[None]:
    """Python runs no handler during a long native call. A thread hears the signal, and ends the process."""
    heard, told = socket.socketpair()
    ended = threading.Event()

    def is_overdue() -> bool:
        return (handler.interrupts or handler.has_interrupted) and signal.getsignal(signal.SIGTERM) is handler

    def watch() -> None:
        while (number := heard.recv(1)) and not ended.is_set():
            if number[0] in _SIGNALS and not ended.wait(_SECONDS_TO_CLEAN_UP) and is_overdue():
                os._exit(INTERRUPTED)

    told.setblocking(False)
    earlier = signal.set_wakeup_fd(told.fileno(), warn_on_full_buffer=False)
    watcher = threading.Thread(target=watch, name="signals", daemon=True)
    watcher.start()
    with heard, told:
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier)
            ended.set()
            told.shutdown(socket.SHUT_WR)
            watcher.join()
