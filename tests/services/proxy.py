"""A TCP proxy on loopback, which counts what a server sends and plays a network's faults."""

import re
import socket
import threading
from contextlib import contextmanager, suppress
from urllib.parse import unquote

from monolith_torch.live.service import HOST

_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (\S+) HTTP/1.1\r\n")
_DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
_FORBIDDEN = b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(_DENIED)


class Proxy:
    """Clients connect to `port`. `fetched` counts the bytes that they were sent, headers included."""

    def __init__(self, server_port):
        self.fetched = self.faults = 0
        self._server_port, self._is_down = server_port, False
        self._break_at = self._unanswered = self._allows = None
        self._clients, self._lock = set(), threading.Lock()
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        _hang_up(self._listener, *self._clients.copy())
        self._listener.close()

    @contextmanager
    def outage(self):
        """End every connection, and each new one at once."""
        self._is_down = True
        _hang_up(*self._clients.copy())
        try:
            yield
        finally:
            self._is_down = False

    @contextmanager
    def policy(self, allows):
        """Refuse as S3 does unless `allows(method, target)`, and refuse to say that a key is absent."""
        self._allows = allows
        try:
            yield
        finally:
            self._allows = None

    def break_after(self, size):
        """End one connection in the middle of its reply, once `size` more bytes have passed."""
        self._break_at = self.fetched + size

    def lose_reply_to(self, text):
        """The server carries out the next request that holds `text`, and its client never hears of that."""
        self._unanswered = text

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        self._clients.add(client)
        with suppress(OSError), client, socket.create_connection((HOST, self._server_port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            if self._is_down:
                self.faults += 1
            else:
                is_muted, methods = threading.Event(), []
                replies = threading.Thread(
                    target=self._replies, args=(server, client, is_muted, methods), daemon=True
                )
                replies.start()
                self._requests(client, server, is_muted, methods)
                replies.join()
        self._clients.discard(client)

    def _requests(self, client, server, is_muted, methods):
        with suppress(OSError):
            while data := client.recv(1 << 16):
                if (text := self._unanswered) and text in data:
                    self._unanswered = None
                    is_muted.set()
                allows, request = self._allows, _REQUEST.match(data)
                if request:
                    methods.append(request[1])
                if allows and request and not allows(request[1].decode(), unquote(request[2])):
                    client.sendall(_FORBIDDEN + _DENIED * (request[1] != b"HEAD"))
                    break
                server.sendall(data)
        _hang_up(server)

    def _replies(self, server, client, is_muted, methods):
        with suppress(OSError):
            while data := server.recv(1 << 16):
                with self._lock:
                    self.fetched += len(data)
                    if self._break_at is not None and self.fetched > self._break_at:
                        self._break_at = None
                        is_muted.set()
                # This one says only that the server waits for the body.
                if is_muted.is_set() and not data.startswith(b"HTTP/1.1 100 "):
                    self.faults += 1
                    break
                if self._allows and data.startswith(b"HTTP/1.1 404"):
                    client.sendall(_FORBIDDEN + _DENIED * (methods[-1] != b"HEAD"))
                    break
                client.sendall(data)
        _hang_up(client)


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
