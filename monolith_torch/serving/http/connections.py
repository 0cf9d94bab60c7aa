"""Limits on slow and idle clients. uvicorn itself times out only the pause after a response.

At a limit, the client that keeps the server waiting is dropped, and not the next one to connect.
"""

import asyncio
import math
import resource
import time
from collections import Counter, deque
from http import HTTPStatus
from typing import Any

import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from monolith_torch.serving.http.limits import RequestLimits

MOST_CONNECTIONS = 1024
KEEP_ALIVE_SECONDS = 75

_PATIENCE_SECONDS = 10.0
_LEAST_BYTES_A_SECOND = 16 << 10
_MOST_HEAD_BYTES = 64 << 10
_MOST_HEADERS = 100
_MOST_PIPELINED = 64
_REASONS = {
    "timeout": (HTTPStatus.REQUEST_TIMEOUT, "the request came too slowly"),
    "connections": (HTTPStatus.SERVICE_UNAVAILABLE, "the server has too many connections: try again"),
    "memory": (HTTPStatus.SERVICE_UNAVAILABLE, "the server has too many unfinished uploads: try again"),
}


class Connections:
    """The open connections of one server. `dropped` counts those that were cut off, by reason."""

    def __init__(self, limits: RequestLimits) -> None:
        self.limits = limits
        self.dropped = Counter(dict.fromkeys(_REASONS, 0))
        self._most = min(MOST_CONNECTIONS, _files_allowed(8 * MOST_CONNECTIONS) // 2)
        self._held: dict[Connection, int] = {}
        self._total = 0
        self._sweep: asyncio.TimerHandle | None = None

    def add(self, connection: "Connection") -> None:
        if len(self._held) >= self._most and (idle := [each for each in self._held if each.can_be_dropped]):
            self._drop(min(idle, key=lambda each: each.last_active), "connections")
        self._held[connection] = 0
        if self._sweep is None:
            self._drop_overdue()

    def discard(self, connection: "Connection") -> None:
        self._total -= self._held.pop(connection, 0)

    def recount(self, connection: "Connection") -> None:
        if connection not in self._held:
            return
        held = connection.held_bytes
        self._total += held - self._held[connection]
        self._held[connection] = held
        while self._total > self.limits.buffered_bytes:
            # By size alone a large honest upload would go, and by age alone a small one on a slow line.
            now = time.monotonic()
            self._drop(max(self._held, key=lambda each: self._held[each] * (now - each.began)), "memory")

    def _drop_overdue(self) -> None:
        now = time.monotonic()
        for connection in [each for each in self._held if each.expiry() < now]:
            self._drop(connection, "timeout")
        self._sweep = asyncio.get_running_loop().call_later(_PATIENCE_SECONDS / 10, self._drop_overdue)

    def _drop(self, connection: "Connection", reason: str) -> None:
        self.dropped[reason] += 1
        self.discard(connection)
        connection.drop(*_REASONS[reason])


class Connection(HttpToolsProtocol):
    """uvicorn's protocol, extended to track deadlines and buffered bytes for `Connections`."""

    def __init__(self, pool: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._pool = pool
        self._unanswered: deque[int] = deque()  # the bytes of each request, the oldest first
        self._is_arriving = False
        self._head_bytes = 0
        self._unread_since = math.inf
        self.began = self.last_active = time.monotonic()
        self._due = self.began + _PATIENCE_SECONDS

    @property
    def can_be_dropped(self) -> bool:
        """False if the client is only waiting for a single response."""
        return len(self._unanswered) != 1 or self._is_arriving or self._unread_since < math.inf

    @property
    def held_bytes(self) -> int:
        return sum(self._unanswered) + self.transport.get_write_buffer_size() if self.can_be_dropped else 0

    def expiry(self) -> float:
        is_owed_an_answer = len(self._unanswered) > self._is_arriving
        return min(math.inf if is_owed_an_answer else self._due, self._unread_since + _PATIENCE_SECONDS)

    def drop(self, status: HTTPStatus, error: str) -> None:
        if self._unanswered and self._unread_since == math.inf and not self.transport.is_closing():
            body = orjson.dumps({"error": error})
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\nconnection: close\r\n"
            head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            self.transport.write(head.encode() + body)
        self.transport.abort()  # `close` would wait until the client has read everything

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so `pause_writing` tells of any byte that is not taken
        self._pool.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._pool.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self.last_active = time.monotonic()
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _MOST_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response("The request's headers are too long.")
        if self._unanswered:
            # The application throws away what is past its limit.
            most = self._pool.limits.body_bytes + _MOST_HEAD_BYTES
            self._unanswered[-1] = min(self._unanswered[-1] + len(data), most)
        self._pool.recount(self)

    def on_message_begin(self) -> None:
        if len(self._unanswered) >= _MOST_PIPELINED:
            raise OverflowError  # uvicorn answers 400, and closes
        super().on_message_begin()
        self._unanswered.append(0)
        self._is_arriving, self.began = True, self.last_active
        self._due = self.began + _PATIENCE_SECONDS

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= _MOST_HEADERS:
            raise OverflowError
        super().on_header(name, value)

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._head_bytes = 0
        # Bytes earn time, which cannot be saved up for a long pause.
        self._due = min(self._due + len(body) / _LEAST_BYTES_A_SECOND, self.last_active + _PATIENCE_SECONDS)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._is_arriving, self._head_bytes = False, 0

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        self.last_active = time.monotonic()
        self._due = self.last_active + (_PATIENCE_SECONDS if self._is_arriving else KEEP_ALIVE_SECONDS)
        super().on_response_complete()
        self._pool.recount(self)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_since = time.monotonic()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unread_since = math.inf
        self._pool.recount(self)


def _files_allowed(wanted: int) -> int:
    """Raises the process's limit towards `wanted`. It is often 1,024, and then nothing could be accepted."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted
