"""A TCP proxy on loopback, which counts what a server sends and plays a network's faults."""

import socket
import threading
from contextlib import contextmanager, suppress

from scripts.services.service import HOST


class Proxy:
    """Clients connect to `port`. `fetched` counts the bytes that they were sent, headers included."""

    def __init__(self, server_port):
        self.fetched = self.faults = 0
        self._server_port, self._is_down = server_port, False
        self._break_at = self._unanswered = None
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
                is_muted = threading.Event()
                replies = threading.Thread(target=self._replies, args=(server, client, is_muted), daemon=True)
                replies.start()
                self._requests(client, server, is_muted)
                replies.join()
        self._clients.discard(client)

    def _requests(self, client, server, is_muted):
        with suppress(OSError):
            while data := client.recv(1 << 16):
                if (text := self._unanswered) and text in data:
                    self._unanswered = None
                    is_muted.set()
                server.sendall(data)
        _hang_up(server)

    def _replies(self, server, client, is_muted):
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
                client.sendall(data)
        _hang_up(client)


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
