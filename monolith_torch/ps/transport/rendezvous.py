"""How the processes of a cluster find each other, at the start and whenever one is replaced.

They meet in a `torch.distributed.Store`, which may still hold what dead processes wrote.
"""

import itertools
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from monolith_torch.errors import InputError

JOIN_TIMEOUT = timedelta(seconds=30)  # for connecting to processes that have just said that they are ready
_POLL_SECONDS = 0.01


class StoreLog:
    """An append-only log in a store: all processes read its entries in one order. Each has a unique name."""

    def __init__(self, store: dist.Store, topic: str) -> None:
        self._store = dist.PrefixStore(topic, store)
        self._read = 0

    def append(self, text: str) -> None:
        entry = f"{uuid.uuid4().hex} {text}"
        for place in itertools.count(self._read):
            if self._store.compare_set(str(place), "", entry).decode() == entry:
                return

    def read_new(self) -> dict[str, str]:
        """The entries appended since the last call, by name."""
        entries = {}
        while self._store.check([str(self._read)]):
            name, _, entries[name] = self._store.get(str(self._read)).decode().partition(" ")
            self._read += 1
        return entries


@dataclass(frozen=True)
class Group:
    """Live processes that agree on who they are. `index` is this one's number among those of its role."""

    name: str
    store: dist.Store
    servers: int
    workers: int
    index: int


class Rendezvous:
    """Each process appends its rank and role. The last entry names a group, formed once all have read it."""

    def __init__(self, store: dist.Store, rank: int, size: int, role: str) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._log = StoreLog(store, "rendezvous")
        self._roles: dict[int, str] = {}
        self._name = ""
        self._log.append(f"{rank} {role}")

    def has_changed(self) -> bool:
        joined = self._log.read_new()
        for self._name, entry in joined.items():
            rank, role = entry.split()
            self._roles[int(rank)] = role
        return bool(joined)

    def gather(self, timeout: float, is_over: Callable[[], bool] = lambda: False) -> Group:
        deadline, answered = time.monotonic() + timeout, None
        while True:
            self.has_changed()
            ready = [f"{self._name}/ready/{rank}" for rank in range(self._size)]
            if answered != self._name:
                self._store.set(ready[self._rank], "yes")
                answered = self._name
            if self._store.check(ready):
                return self._group()
            if time.monotonic() > deadline or is_over():
                absent = [str(rank) for rank, key in enumerate(ready) if not self._store.check([key])]
                raise TimeoutError(f"the cluster did not form: nothing came from rank {', '.join(absent)}")
            time.sleep(_POLL_SECONDS)

    def _group(self) -> Group:
        roles = [self._roles[rank] for rank in range(self._size)]
        servers, workers = roles.count("server"), roles.count("worker")
        if not servers or not workers:
            raise InputError(f"a cluster needs a server and a worker; this has {servers} and {workers}")
        index = roles[: self._rank].count(roles[self._rank])
        return Group(self._name, dist.PrefixStore(self._name, self._store), servers, workers, index)
