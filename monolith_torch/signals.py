"""Handling Ctrl-C and SIGTERM. They end a program at once, except while it has work to save."""

import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

INTERRUPTED = 130

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SECONDS_TO_CLEAN_UP = 5.0
_LOOK_SECONDS = 0.1

# A handler runs between any two lines of the main thread. If that thread holds an Event's lock, as it does
# within `wait` and `set`, then a handler that sets the Event waits for ever.
_being_set: set[threading.Event] = set()


def set_stop(stop: threading.Event) -> None:
    """Call `stop.set()` without deadlocking if a signal handler calls this again in the middle."""
    if stop not in _being_set:
        try:
            _being_set.add(stop)
            stop.set()
        finally:
            _being_set.discard(stop)


def wait_for_stop(stop: threading.Event, seconds: float = math.inf) -> None:
    """`stop.wait(seconds)`, for an event that a signal's handler may set."""
    deadline = time.monotonic() + seconds
    while not stop.is_set() and (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, _LOOK_SECONDS))


@dataclass
class StopHandler:
    """A command's signal handler. It sets `stop`, and also raises if `interrupts` or on a second Ctrl-C."""

    stop: threading.Event
    interrupts: bool
    has_interrupted: bool = False

    def __call__(self, number: int = signal.SIGTERM, _: Any = None) -> None:
        is_repeated = self.stop.is_set() and number == signal.SIGINT
        set_stop(self.stop)
        if self.interrupts or is_repeated:
            # Once only, or a cluster's next signal would cut the cleaning up short.
            self.interrupts, self.has_interrupted = False, True
            raise KeyboardInterrupt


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
def interrupts_deferred(stop: threading.Event, has_stopped: Callable[[], bool]) -> Iterator[None]:
    """Defer the first Ctrl-C to the end of the block, and set `stop`, so no step is left half done.

    Under a command's `StopHandler`, the interrupt is raised only if the block ran to completion anyway. If
    it `has_stopped` early, the command is left to report that and exit by itself.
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
        set_stop(stop)

    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        was_interrupted = signal.signal(signal.SIGINT, signal.default_int_handler) is not on_interrupt
        if was_interrupted:
            stop.clear()
    if was_interrupted:
        raise KeyboardInterrupt


@contextmanager
def signals_held() -> Iterator[None]:
    """Block the stop signals. A process started in the block gets none until it calls `on_stop_signal`."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def on_stop_signal(action: Callable[[], Any]) -> None:
    for number in _SIGNALS:
        signal.signal(number, lambda *_: action())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


@contextmanager
def _handled_by(handler: StopHandler) -> Iterator[None]:
    earlier = {number: signal.signal(number, handler) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, each in earlier.items():
            if isinstance(each, StopHandler) and handler.stop.is_set():
                each.interrupts = False  # the command is ending already
                set_stop(each.stop)
            signal.signal(number, each)


@contextmanager
def _watched(handler: StopHandler) -> Iterator[None]:
    """Python runs no handler during a long native call, so a thread sees the signal and ends the process."""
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
