import itertools
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from monolith_torch import cores
from monolith_torch.cores import map_ahead


def test_results_come_in_order_though_a_later_one_is_made_first(monkeypatch):
    monkeypatch.setattr(cores, "available_cores", lambda: 2)
    second_is_made = threading.Event()

    def make(number):
        assert second_is_made.wait(60) if number == 0 else second_is_made.set() is None
        return -number

    assert list(map_ahead(make, range(50))) == [-number for number in range(50)]


@pytest.mark.parametrize(("divisors", "error"), [([1, 1, 0], ZeroDivisionError), ([1, 1], KeyError)])
def test_an_error_of_the_function_or_the_items_comes_in_its_turn(divisors, error):
    def items():
        yield from divisors
        raise KeyError

    results = map_ahead(lambda divisor: 6 // divisor, items())
    assert [next(results), next(results)] == [6, 6]
    with pytest.raises(error):
        next(results)


@pytest.mark.parametrize(("size", "ahead"), [(1, 8), (1 << 30, 1)])
def test_large_results_are_made_less_far_ahead(size, ahead, monkeypatch):
    monkeypatch.setattr(cores, "available_cores", lambda: 64)
    items = itertools.count()
    results = map_ahead(lambda number: (number, np.broadcast_to(np.uint8(0), size)), items)
    assert [number for number, _ in itertools.islice(results, 20)] == list(range(20))
    assert next(items) == 20 + ahead


def test_a_thread_that_hangs_does_not_keep_the_process():
    program = """
import time
from monolith_torch import cores
cores._SECONDS_AT_EXIT = 0.01
sleeps = cores.map_ahead(time.sleep, [0, 600, 600])
next(sleeps)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_a_forked_child_finds_no_lock_held_and_can_go_on_with_the_results():
    program = """
import os, signal, threading, time
from monolith_torch.cores import map_ahead
lock, has_begun = threading.Lock(), threading.Event()
def make(number):
    if number == 1:
        with lock:
            has_begun.set()
            time.sleep(0.2)
    return number
results = map_ahead(make, range(50))
next(results), has_begun.wait()
if not os.fork():
    signal.alarm(60)
    os._exit(lock.locked() or list(results) != list(range(1, 50)))
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_duckdb_keeps_to_the_cores_of_the_process():
    from monolith_torch.data.formats import duck

    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(before)])
    cores.available_cores.cache_clear()
    try:
        with duck.connect() as connection:
            assert connection.sql("SELECT current_setting('threads')").fetchall() == [(1,)]
    finally:
        os.sched_setaffinity(0, before)
        cores.available_cores.cache_clear()
