"""File objects that survive a broken connection and raise our own errors."""

import bisect
import io
import os
from collections.abc import Callable, Iterable
from typing import Any

from monolith_torch.io.backends import Backend, Local, Status
from monolith_torch.io.failures import explained

Retried = Callable[[str, Callable[[], Any]], Any]  # is given the action, for messages, and the call


class Reader(io.RawIOBase):
    """Fetches just the bytes that are asked for. After a failure it goes on from the same place."""

    def __init__(self, backend: Backend, path: str, status: Status, retried: Retried) -> None:
        self._backend, self._path, self._status, self._retried = backend, path, status, retried
        self.is_remote, self.version = not isinstance(backend, Local), status.version
        self._file: Any = None
        self._position, self._has_failed = 0, False
        self._held: list[tuple[int, bytes]] = []

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = (0, self._position, self._status.size or 0)[whence]
        if origin + offset < 0:
            raise OSError("the file is too short")
        self._position = origin + offset
        return self._position

    def prefetch(self, spans: Iterable[range]) -> None:
        """Hold these bytes in place of any others. Spans that touch take one request."""
        merged: list[range] = []
        for span in sorted(spans, key=lambda span: span.start):
            if merged and span.start <= merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
            else:
                merged.append(span)
        self._held = [(span.start, self._fetch(span.start, len(span))) for span in merged]

    def read(self, size: int | None = -1) -> bytes:
        size = -1 if size is None else size
        content = None
        if index := bisect.bisect(self._held, self._position, key=lambda held: held[0]):
            start, held = self._held[index - 1]
            if size >= 0 and self._position + size <= start + len(held):
                content = held[self._position - start : self._position - start + size]
        content = self._fetch(self._position, size) if content is None else content
        self._position += len(content)
        return content

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        if self.is_remote:
            content = self.read(len(buffer))
            buffer[: len(content)] = content
        else:
            content = self._fetch(self._position, len(buffer), memoryview(buffer).cast("B"))
            self._position += len(content)
        return len(content)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()

    def _fetch(self, start: int, size: int, into: memoryview | None = None) -> Any:
        if (total := self._status.size) is not None:
            size = max(0, total - start if size < 0 else min(size, total - start))
        return self._retried("read", lambda: self._fetch_once(start, size, into)) if size else b""

    def _fetch_once(self, start: int, size: int, into: memoryview | None) -> bytes | memoryview:
        if self._has_failed:
            self._file = None
            if self._backend.status(self._path).version != self._status.version:
                raise RuntimeError("it changed while it was being read")
        self._has_failed = True  # until it is known to have worked
        if self._file is None:
            self._file = self._backend.open(self._path)
        if self._file.tell() != start:
            self._file.seek(start)
        content = self._file.read(size) if into is None else into[: self._file.readinto(into[:size])]
        if self._status.size is not None and len(content) != size:
            raise ConnectionError(f"{len(content)} of {size} bytes arrived")
        self._has_failed = False
        return content


class LocalWriter(io.FileIO):
    """Translates the errors of its own writes, but not those of the code that produces the content."""

    def __init__(self, file: str | int, mode: str, shown: str) -> None:
        super().__init__(file, mode)
        self._shown = shown

    def write(self, content: Any) -> int:
        with explained(self._shown, "written"):
            return super().write(content)


class Appender(io.RawIOBase):
    """Knows how long the file should be, so that a write that is repeated adds nothing twice."""

    def __init__(self, backend: Backend, path: str, size: int, retried: Retried) -> None:
        self._backend, self._path, self._size, self._retried = backend, path, size, retried

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        self._retried("written", lambda: self._backend.append(self._path, self._size, bytes(content)))
        self._size += len(content)
        return len(content)
