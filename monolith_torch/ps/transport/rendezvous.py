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


class Bulletin:
    """Notices that all processes read in the same order. Each has a name of its own."""

    def __init__(self, meeting: dist.Store, topic: str) -> None:
        self._store = dist.PrefixStore(topic, meeting)
        self._read = 0

    def post(self, text: str) -> None:
        notice = f"{uuid.uuid4().hex} {text}"
        for place in itertools.count(self._read):
            if self._store.compare_set(str(place), "", notice).decode() == notice:
                return

    def news(self) -> dict[str, str]:
        """The notices posted since the last call, by name."""
        notices = {}
        while self._store.check([str(self._read)]):
            name, _, notices[name] = self._store.get(str(self._read)).decode().partition(" ")
            self._read += 1
        return notices


@dataclass(frozen=True)
class Group:
    """Live processes that agree on who they are. `index` is this one's number among those of its role."""

    name: str
    meeting: dist.Store
    servers: int
    workers: int
    index: int


class Roster:
    """Each process posts its rank and role. The last notice names a group, formed once all have read it."""

    def __init__(self, meeting: dist.Store, rank: int, size: int, role: str) -> None:
        self._meeting, self._rank, self._size = meeting, rank, size
        self._bulletin = Bulletin(meeting, "roster")
        self._roles: dict[int, str] = {}
        self._name = ""
        self._bulletin.post(f"{rank} {role}")

    def has_changed(self) -> bool:
        news = self._bulletin.news()
        for self._name, notice in news.items():
            rank, role = notice.split()
            self._roles[int(rank)] = role
        return bool(news)

    def gather(self, timeout: float, is_over: Callable[[], bool] = bool) -> Group:
        deadline, answered = time.monotonic() + timeout, None
        while True:
            self.has_changed()
            ready = [f"{self._name}/ready/{rank}" for rank in range(self._size)]
            if answered != self._name:
                self._meeting.set(ready[self._rank], "yes")
                answered = self._name
            if self._meeting.check(ready):
                return self._group()
            if time.monotonic() > deadline or is_over():
                absent = [str(rank) for rank, key in enumerate(ready) if not self._meeting.check([key])]
                raise TimeoutError(f"the cluster did not form: nothing came from rank {', '.join(absent)}")
            time.sleep(_POLL_SECONDS)

    def _group(self) -> Group:
        roles = [self._roles[rank] for rank in range(self._size)]
        servers, workers = roles.count("server"), roles.count("worker")
        if not servers or not workers:
            raise InputError(f"a cluster needs a server and a worker; this has {servers} and {workers}")
        index = roles[: self._rank].count(roles[self._rank])
        return Group(self._name, dist.PrefixStore(self._name, self._meeting), servers, workers, index)
