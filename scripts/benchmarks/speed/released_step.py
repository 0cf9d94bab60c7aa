"""The last release's step, in a process that has imported that release in place of this tree."""

import multiprocessing
import pkgutil
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

from scripts.benchmarks.speed.release import release_tree

_held: dict[str, Any] = {}


def _begin(tree: str, fields: dict[str, Any]) -> None:
    sys.path.insert(0, tree)
    module = pkgutil.resolve_name("scripts.benchmarks.speed.workload")
    assert module.mt.__file__.startswith(tree)
    _held["contestant"] = module.Ours(module.Workload(**fields))


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_held["contestant"], method)(*arguments)


class Released:
    """A `Contestant`. The other process does the timing."""

    def __init__(self, process: ProcessPoolExecutor) -> None:
        self._process = process

    def __call__(self, batches: Any) -> float:
        return self._process.submit(_call, "__call__", batches).result()

    def vectors(self, numbers: Any) -> Any:
        return self._process.submit(_call, "vectors", numbers).result()


@contextmanager
def released(fields: dict[str, Any]) -> Iterator[Released]:
    with release_tree() as tree, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_begin, str(tree), fields).result()
        yield Released(process)
