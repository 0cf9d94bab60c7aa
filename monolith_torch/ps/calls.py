"""Named calls over a transport. However often a call is sent, it runs once.

A slow call is answered with `Pending` every second. So no message is long under way, a timeout means a lost
server and not a large snapshot, and a transport can be replaced while an upload goes on.
"""

import itertools
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from monolith_torch.errors import InputError
from monolith_torch.ps.messages import Failure, Pending, Request, pack, unpack
from monolith_torch.ps.transport.interface import Transport

_PENDING_SECONDS = 1.0
_CALLS_AT_ONCE = 8  # to each server, from the threads that train, prefetch, upload and publish


class Responder:
    """A transport's handler. `pull` runs whenever it is asked for, since it changes nothing."""

    def __init__(self, methods: Mapping[str, Callable[..., Any]]) -> None:
        self._methods = methods
        self._latest: dict[str, tuple[int, Future[np.ndarray]]] = {}
        self._lock = threading.Lock()

    def __call__(self, message: np.ndarray) -> np.ndarray:
        try:
            request = unpack(message)
            if request.method not in self._methods:
                raise InputError(f"this server has no method {request.method!r}")
            return self._run(request) if request.method == "pull" else self._run_once(request)
        except Exception as error:
            return pack(Failure.of(error))

    def _run_once(self, request: Request) -> np.ndarray:
        with self._lock:
            number, reply = self._latest.get(request.channel, (-1, Future()))
            if request.number < number:
                raise InputError("the caller has given up on this call")
            if request.number > number:
                reply = Future()
                self._latest[request.channel] = request.number, reply
        if request.number > number and request.method == "push":
            reply.set_result(self._run(request))  # it is quick, and a thread would slow every step
        elif request.number > number:
            threading.Thread(target=lambda: reply.set_result(self._run(request)), daemon=True).start()
        try:
            return reply.result(_PENDING_SECONDS)
        except TimeoutError:
            return pack(Pending())

    def _run(self, request: Request) -> np.ndarray:
        try:
            return pack(self._methods[request.method](*request.arguments))
        except Exception as error:
            return pack(Failure.of(error))


class Caller:
    """Calls the responders of `servers` servers, and raises here what a method raised there."""

    def __init__(self, transport: Transport, servers: int) -> None:
        self.servers = servers
        self._transport = transport
        self._numbers = itertools.count()
        self._idle_channels: list[str] = []
        self._threads = ThreadPoolExecutor(_CALLS_AT_ONCE * servers, thread_name_prefix="calls")

    def call(self, server: int, method: str, *arguments: Any) -> Any:
        return self._prepare(server, method, arguments)()

    def call_each(self, method: str, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """Call all servers at once, each with its own arguments. All have finished when this ends."""
        first, *others = (self._prepare(server, method, own) for server, own in enumerate(arguments))
        replies = [self._threads.submit(call) for call in others]
        try:
            reply = first()
        finally:
            wait(replies)
        return [reply, *(other.result() for other in replies)]

    def call_all(self, method: str, *arguments: Any) -> list[Any]:
        return self.call_each(method, [arguments] * self.servers)

    def begin_each(self, method: str, arguments: Sequence[Sequence[Any]]) -> list[Future[Any]]:
        """As `call_each`, without waiting. The arguments have been copied when this returns."""
        calls = [self._prepare(server, method, own) for server, own in enumerate(arguments)]
        return [self._threads.submit(call) for call in calls]

    def _prepare(self, server: int, method: str, arguments: Sequence[Any]) -> Callable[[], Any]:
        try:
            channel = self._idle_channels.pop()
        except IndexError:
            channel = uuid.uuid4().hex
        request = pack(Request(channel, next(self._numbers), method, arguments))

        def call() -> Any:
            while isinstance(reply := unpack(self._transport.call(server, request)), Pending):
                pass
            self._idle_channels.append(channel)
            if isinstance(reply, Failure):
                raise reply.error(server)
            return reply

        return call
