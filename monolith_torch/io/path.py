"""A file or a folder, local or remote."""

import fcntl
import functools
import io
import os
import posixpath
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, TypeVar

from monolith_torch.errors import InputError
from monolith_torch.io.backends import Local, ObjectStore, Status
from monolith_torch.io.failures import explained, retried
from monolith_torch.io.streams import Appender, LocalWriter, Reader
from monolith_torch.io.urls import resolve

Location = str | os.PathLike[str]

_Value = TypeVar("_Value")

_ABSENT = (FileNotFoundError, NotADirectoryError)
_DRAFT = re.compile(r"\.(?P<name>.+)\.[0-9a-f]{8}\.partial")
_BUFFER_BYTES, _LOCAL_BUFFER_BYTES = 4 << 20, 64 << 10


def is_draft(name: str) -> bool:
    """Whether this names a draft: the hidden temporary file of an atomic write, which a kill may leave."""
    return bool(_DRAFT.fullmatch(name))


def final_name(name: str) -> str:
    """Return the name that a draft was to be renamed to. Any other name is returned unchanged."""
    return found["name"] if (found := _DRAFT.fullmatch(name)) else name


def temporary_file() -> IO[bytes]:
    """A local file with no name, so that not even a kill leaves it behind."""
    shown = _temporary()
    with explained(shown, "written"), tempfile.TemporaryFile() as file:
        return io.BufferedRandom(LocalWriter(os.dup(file.fileno()), "r+", shown))


class StoragePath:
    """A local path or a URL. Each call retries transient failures, and raises as `failures.explained` says.

    Names are literal, not patterns. `url` is valid in every process, and `path` is within the file system.
    """

    def __init__(self, url: Location) -> None:
        self._origin = os.fspath(url)
        self._backend, self.path = resolve(self._origin)
        self.is_local = isinstance(self._backend, Local)
        self.url = self.path if self.is_local else self._origin.rstrip("/")

    def __str__(self) -> str:
        """Without any password."""
        return re.sub(r"(://[^/:@]*):[^/@]*@", r"\1@", self.url)

    def __reduce__(self) -> Any:
        # Each process makes its own client.
        origin = self.path if self.is_local else self._origin
        return StoragePath, (origin,), {"path": self.path, "url": self.url}

    def __truediv__(self, name: str) -> "StoragePath":
        return self._at(posixpath.join(self.path, name), posixpath.join(self.url, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "StoragePath":
        """A root, or a bucket, is its own parent."""
        path = posixpath.dirname(self.path)
        return self._at(path, self.url.rpartition("/")[0] or "/") if path not in ("", self.path) else self

    def exists(self) -> bool:
        return self._status() is not None

    def is_file(self) -> bool:
        return (status := self._status()) is not None and not status.is_folder

    def is_folder(self) -> bool:
        return (status := self._status()) is not None and status.is_folder

    def entries(self) -> dict[str, bool]:
        """Map the sorted names in a folder to whether each is a folder. A file or a missing path has none."""
        with suppress(*_ABSENT):
            return dict(sorted(self._retried("listed", lambda: self._backend.entries(self.path)).items()))
        return {}

    def walk(self) -> list[str]:
        """The files at any depth, by relative name. A hidden folder is one entry, which ends in a slash."""
        return self._retried("listed", lambda: sorted(self._backend.walk(self.path)))

    def open(self) -> IO[bytes]:
        """For reading from start to end: it reads ahead."""
        # The system reads ahead in a local file, and what passes through a buffer is copied once more.
        return io.BufferedReader(
            self.open_unbuffered(), _LOCAL_BUFFER_BYTES if self.is_local else _BUFFER_BYTES
        )

    def open_unbuffered(self) -> Reader:
        """For reading parts. Each read is a request."""
        if (status := self._status()) is None or status.is_folder:
            raise FileNotFoundError(f"{self}: no such file")
        return Reader(self._backend, self.path, status, self._retried)

    def read_bytes(self) -> bytes:
        """Read the whole file. If it is being replaced, the result is the old or the new content."""
        try:
            return self._retried("read", lambda: self._backend.read(self.path))
        except NotADirectoryError:
            raise FileNotFoundError(f"{self}: no such file") from None

    def make_folder(self) -> None:
        self._written(lambda: self._backend.make_folder(self.path))

    def write_bytes(self, content: bytes) -> None:
        with self.create() as file:
            file.write(content)

    def claim(self, content: bytes, *, private: bool = False) -> bytes:
        """Write a file unless it exists, and return what it holds. Of all who try, exactly one writes."""
        with self.create(replace=False, private=private) as file:
            file.write(content)
        return self.read_bytes()

    @contextmanager
    def create(self, *, replace: bool = True, private: bool = False) -> Iterator[IO[bytes]]:
        """Write a file atomically, and create its folder. This is the only way in which files are committed.

        With `replace=False` an existing file is kept, even one created concurrently. With `private`, no other
        user can read it. A local file is synced before the rename and its folder after, so commits survive a
        power cut in order. A remote file is buffered in a temporary file, so that its upload can be retried.
        """
        if not self.is_local:
            with temporary_file() as file:
                with _writer(file, _temporary()) as content:
                    yield content
                self.upload(file, replace=replace)
            return
        self.parent.make_folder()
        opener = functools.partial(os.open, mode=0o600 if private else 0o666)
        with (
            self._draft(replace) as draft,
            self._written(lambda: io.FileIO(draft, "x", opener=opener)) as raw,
        ):
            with _writer(raw, str(self)) as content:
                yield content
            self._written(lambda: os.fsync(raw.fileno()))

    def upload(self, source: IO[bytes], *, replace: bool = True) -> None:
        """As `create`, with all of a local file."""
        source.flush()
        if self.is_local:
            source.seek(0)
            with self.create(replace=replace) as file:
                shutil.copyfileobj(source, file, _BUFFER_BYTES)
        elif isinstance(store := self._backend, ObjectStore):
            self._written(lambda: (store.upload if replace else store.upload_if_absent)(source, self.path))
        else:
            with self._draft(replace) as draft:
                self._written(lambda: self._backend.upload(source, draft))

    @property
    def can_grow(self) -> bool:
        return self.is_local or self._backend.has_folders

    @contextmanager
    def append(self, *, truncate: bool = False) -> Iterator[IO[bytes]]:
        """Append at each flush. An object store cannot append, so it gets the whole file at the end."""
        if self.is_local:
            self.parent.make_folder()
            raw = self._written(lambda: LocalWriter(self.path, "w" if truncate else "a", str(self)))
            with io.BufferedWriter(raw) as file:
                yield file
        elif self.can_grow:
            if truncate or not self.exists():
                self.write_bytes(b"")
            size = self._written(lambda: self._backend.settled_size(self.path))
            appender = Appender(self._backend, self.path, size, self._retried)
            with io.BufferedWriter(appender, _BUFFER_BYTES) as file:
                yield file
        else:
            # What was written before an error of the caller's is kept, as it is elsewhere.
            with temporary_file() as spool:
                if not truncate and self.exists():
                    with self.open() as earlier:
                        shutil.copyfileobj(earlier, spool, _BUFFER_BYTES)
                self.upload(spool)  # so that a refusal comes now, and not after all the work
                try:
                    with _writer(spool, _temporary()) as file:
                        yield file
                finally:
                    self.upload(spool)

    @contextmanager
    def locked(self, refusal: str) -> Iterator[None]:
        """Lock a local folder against other processes, or raise `refusal`. A remote one is not locked."""
        self.make_folder()
        if not self.is_local:
            yield
            return
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(refusal) from None
            yield
        finally:
            os.close(descriptor)

    def remove(self) -> None:
        """Remove a file, if it is there."""
        with suppress(*_ABSENT):
            self._retried("removed", lambda: self._backend.remove(self.path))

    def remove_tree(self) -> None:
        """Remove a folder with all that it holds, or a file, if it is there."""
        if not self.is_folder():
            self.remove()
            return
        with suppress(*_ABSENT):
            self._retried("removed", lambda: self._backend.remove_tree(self.path))

    @contextmanager
    def _draft(self, replace: bool) -> Iterator[str]:
        """The path of a hidden file to write, which takes this name if the block ends well."""
        # The name is cut so that the draft's is not too long where the file's is not.
        draft, is_gone = self.parent / f".{self.name[:55]}.{secrets.token_hex(4)}.partial", False
        try:
            yield draft.path
            self._written(lambda: self._backend.rename(draft.path, self.path, replace))
            is_gone = replace
        finally:
            if not is_gone:
                with suppress(OSError):
                    draft.remove()

    def _at(self, path: str, url: str) -> "StoragePath":
        other = object.__new__(StoragePath)
        vars(other).update(vars(self), path=path, url=url)
        return other

    def _status(self) -> Status | None:
        with suppress(*_ABSENT):
            return self._retried("read", lambda: self._backend.status(self.path))
        return None

    def _written(self, call: Callable[[], _Value]) -> _Value:
        try:
            return self._retried("written", call)
        except NotADirectoryError:
            raise InputError(f"{self} cannot be written: a folder in its path is a file") from None

    def _retried(self, action: str, call: Callable[[], _Value]) -> _Value:
        server = "" if self.is_local else "/".join(self.url.split("/")[:3])
        return retried(server, str(self), action, call)


def _writer(file: IO[bytes], shown: str) -> IO[bytes]:
    """A stream to the end of `file`, which its user is free to close."""
    return io.BufferedWriter(LocalWriter(os.dup(file.fileno()), "a", shown))


def _temporary() -> str:
    return f"a temporary file in {tempfile.gettempdir()}"
