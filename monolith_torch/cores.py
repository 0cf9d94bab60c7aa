"""The number of available cores, and a prefetching `map` that runs on threads."""

import atexit
import functools
import itertools
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Tasks = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]

# More would mostly wait for the GIL.
_MOST_THREADS = 4
_LEAST_AHEAD, _BYTES_AHEAD = 2, 128 << 20
_SECONDS_AT_EXIT, _SECONDS_AT_FORK = 2, 30

_futures = weakref.WeakSet[Future[Any]]()


@functools.cache
def available_cores() -> int:
    """Count the cores within the process's CPU affinity and its container's quota."""
    import joblib

    return joblib.cpu_count()


def map_ahead(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """As `map`, but a few results are computed ahead on other threads. Errors are raised in order.

    The larger the results, the fewer are buffered. The threads are daemons, unlike an executor's, so one that
    hangs on the network does not keep the process from exiting.
    """
    tasks: _Tasks = queue.SimpleQueue()
    submitted = _submitted(function, items, tasks)
    pending = deque(itertools.islice(submitted, _LEAST_AHEAD))
    threads = min(available_cores(), _MOST_THREADS) if len(pending) > 1 else 0
    process = os.getpid()
    try:
        for _ in range(threads):
            threading.Thread(target=_work, args=(tasks,), name="ahead", daemon=True).start()
        while pending:
            if not threads or os.getpid() != process:  # a forked child has none of them
                tasks.put(None)
                _work(tasks)
            yield (result := pending.popleft().result())
            ahead = min(2 * threads + 1, max(_LEAST_AHEAD, _BYTES_AHEAD // max(1, _bytes_of(result))))
            pending.extend(itertools.islice(submitted, max(0, ahead - len(pending))))
    finally:
        for future in pending:
            future.cancel()
        for _ in range(threads):
            tasks.put(None)


def map_heavy_ahead(
    function: Callable[[_Item], _Result], items: Iterable[_Item], is_light: Callable[[_Item], bool]
) -> Iterator[_Result]:
    """As `map_ahead`, but light items run inline, where passing the GIL would cost more than the work."""
    for are_light, run in itertools.groupby(items, is_light):
        yield from (map if are_light else map_ahead)(function, run)


def _bytes_of(result: Any) -> int:
    return sum(map(_bytes_of, result)) if isinstance(result, tuple) else getattr(result, "nbytes", 0)


def _submitted(function: Callable[[Any], Any], items: Iterable[Any], tasks: _Tasks) -> Iterator[Future[Any]]:
    try:
        for item in items:
            _futures.add(future := Future[Any]())
            tasks.put((future, functools.partial(function, item)))
            yield future
    except Exception as error:
        future = Future()
        future.set_exception(error)
        yield future


def _work(tasks: _Tasks) -> None:
    for future, call in iter(tasks.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
        del future, call


@atexit.register
def _finish() -> None:
    """Wait for running tasks, since a thread that is inside Arrow when Python exits would crash it."""
    wait([future for future in list(_futures) if not future.cancel()], _SECONDS_AT_EXIT)


def _settle() -> None:
    """Wait for tasks before a fork, since a lock that a thread holds then is never released in the child."""
    wait(list(_futures), _SECONDS_AT_FORK)


os.register_at_fork(before=_settle, after_in_child=_futures.clear)
