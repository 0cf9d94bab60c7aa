"""The few calls that we make of a file system. Each is safe to repeat, and raises its client's errors.

None is one of fsspec's bulk calls, which read brackets in a name as a pattern and pass over errors.
"""

import os
import posixpath
import shutil
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import fsspec

_COPY_BYTES = 8 << 20


@dataclass(frozen=True)
class Status:
    """`version` changes when the file does. A web server need not tell the `size`."""

    is_folder: bool
    size: int | None = 0
    version: Hashable = None


def is_hidden(name: str) -> bool:
    """By Hadoop's convention, which marks manifests and unfinished files."""
    return name.startswith((".", "_"))


class Backend:
    """Any file system of fsspec's that has folders, and renames in one step."""

    has_folders = True

    def __init__(self, filesystem: fsspec.AbstractFileSystem) -> None:
        self.filesystem = filesystem

    def status(self, path: str) -> Status:
        self.filesystem.invalidate_cache()
        info = self.filesystem.info(path)
        stamps = (info.get(key) for key in ("size", "ETag", "mtime", "modification_time", "modificationTime"))
        return Status(info["type"] == "directory", info.get("size"), tuple(stamps))

    def exists(self, path: str) -> bool:
        """Unlike fsspec's `exists`, this raises if the server is down instead of returning False."""
        try:
            self.status(path)
        except FileNotFoundError:
            return False
        return True

    def entries(self, path: str) -> dict[str, bool]:
        """Each name in a folder, and whether it is a folder itself."""
        self.filesystem.invalidate_cache()
        found = {info["name"].rstrip("/"): info["type"] for info in self.filesystem.ls(path, detail=True)}
        # A file is listed as its own content, and so is the marker of a folder in a bucket.
        found.pop(path.rstrip("/"), None)
        return {posixpath.basename(name): kind == "directory" for name, kind in found.items()}

    def walk(self, path: str) -> Iterator[str]:
        """The files at any depth, relative to `path`. A hidden folder is one entry, which ends in a slash."""
        for name, is_folder in self.entries(path).items():
            if not is_folder:
                yield name
            elif is_hidden(name):
                yield f"{name}/"
            else:
                yield from (f"{name}/{below}" for below in self.walk(posixpath.join(path, name)))

    def open(self, path: str) -> IO[bytes]:
        return self.filesystem.open(path, "rb")

    def read(self, path: str) -> bytes:
        return self.filesystem.cat_file(path)

    def make_folder(self, path: str) -> None:
        self.filesystem.makedirs(path, exist_ok=True)

    def upload(self, source: IO[bytes], path: str) -> None:
        self.make_folder(posixpath.dirname(path))
        source.seek(0)
        with self.filesystem.open(path, "wb") as target:
            shutil.copyfileobj(source, target, _COPY_BYTES)
        self._expect_size(path, source.tell())

    def settled_size(self, path: str) -> int:
        """Return the size of a file that is about to be appended to, once earlier writes are counted."""
        return self.status(path).size or 0

    def append(self, path: str, size: int, content: bytes) -> None:
        """Write `content` after the first `size` bytes, skipping any part that an earlier try wrote."""
        done = self.settled_size(path) - size
        if not 0 <= done <= len(content):
            raise RuntimeError("something else is writing to it")
        if done < len(content):
            self._extend(path, content[done:])
            self._expect_size(path, size + len(content))

    def rename(self, draft: str, path: str, replace: bool) -> None:
        """If the draft is gone, an earlier try renamed it and only its reply was lost."""
        if self.exists(draft):
            if replace and self.exists(path):
                self._replace(draft, path)
            else:
                with suppress(FileExistsError, FileNotFoundError):
                    self.filesystem.mv(draft, path)
        # WebHDFS does not say when a rename fails.
        if not self.exists(path) or (replace and self.exists(draft)):
            raise RuntimeError("its temporary file could not be renamed")

    def remove(self, path: str) -> None:
        self.filesystem.rm_file(path)

    def remove_tree(self, path: str) -> None:
        for name, is_folder in self.entries(path).items():
            (self.remove_tree if is_folder else self.remove)(posixpath.join(path, name))
        if self.has_folders:
            self.filesystem.rmdir(path)

    def _extend(self, path: str, content: bytes) -> None:
        with self.filesystem.open(path, "ab") as target:
            target.write(content)

    def _replace(self, draft: str, path: str) -> None:
        self.remove(path)
        self.filesystem.mv(draft, path)

    def _expect_size(self, path: str, size: int) -> None:
        if (found := self.status(path).size) != size:
            raise ConnectionError(f"{found} of {size} bytes arrived")


class Local(Backend):
    def status(self, path: str) -> Status:
        facts = os.stat(path)
        return Status(os.path.isdir(path), facts.st_size, (facts.st_size, facts.st_mtime_ns))

    def entries(self, path: str) -> dict[str, bool]:
        with os.scandir(path) as found:
            return {entry.name: entry.is_dir() for entry in found}

    def open(self, path: str) -> IO[bytes]:
        return open(path, "rb")

    def make_folder(self, path: str) -> None:
        try:
            os.makedirs(path, exist_ok=True)
        except FileExistsError:
            raise NotADirectoryError(f"{path} is a file") from None

    def rename(self, draft: str, path: str, replace: bool) -> None:
        with suppress(FileExistsError):
            (os.replace if replace else os.link)(draft, path)
        # The file has its name by now, and some mounts cannot sync a folder.
        with suppress(OSError):
            folder = os.open(os.path.dirname(path), os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def remove(self, path: str) -> None:
        os.unlink(path)

    def remove_tree(self, path: str) -> None:
        os.unlink(path) if os.path.islink(path) else shutil.rmtree(path)


class ObjectStore(Backend):
    """An object appears whole or not at all, so it needs no draft."""

    has_folders = False

    def make_folder(self, path: str) -> None:
        """Do nothing. Object stores have no folders, and the client would create the bucket."""

    def upload(self, source: IO[bytes], path: str) -> None:
        # Not through `open`, which stores what it has so far when it is closed after a failure.
        source.seek(0)
        self.filesystem.put_file(f"/dev/fd/{source.fileno()}", path)

    def upload_if_absent(self, source: IO[bytes], path: str) -> None:
        """The store decides between two writers: on S3, by `If-None-Match`."""
        # Asked first, for a store that passes over the condition.
        if self.exists(path):
            return
        source.seek(0)
        try:
            self.filesystem.put_file(f"/dev/fd/{source.fileno()}", path, mode="create")
        except Exception:
            # Each client has an error of its own for a name that is taken.
            if not self.exists(path):
                raise


class S3(ObjectStore):
    def status(self, path: str) -> Status:
        try:
            return super().status(path)
        except PermissionError:
            # Under a policy for one prefix, S3 also refuses to say that a key does not exist.
            if self._keys(path):
                return Status(is_folder=True)
            with suppress(PermissionError):
                folder, name = posixpath.split(path)
                if path in self.filesystem.find(folder, maxdepth=1, prefix=name):
                    raise RuntimeError("access is denied") from None
            raise FileNotFoundError(path) from None

    def walk(self, path: str) -> Iterator[str]:
        """One request lists a thousand keys, at any depth."""
        names: dict[str, None] = {}
        for key in self._keys(path):
            *folders, name = key.split("/")
            if hidden := [depth for depth, folder in enumerate(folders, 1) if is_hidden(folder)]:
                names["/".join(folders[: hidden[0]]) + "/"] = None
            elif name:
                names[key] = None
        return iter(names)

    def open(self, path: str) -> IO[bytes]:
        return self.filesystem.open(path, "rb", cache_type="none")

    def read(self, path: str) -> bytes:
        try:
            return super().read(path)
        except PermissionError:
            self.status(path)  # which tells a key that is absent from one that is forbidden
            raise

    def _keys(self, path: str) -> list[str]:
        """Relative to `path`. With a prefix, `find` asks for nothing outside it."""
        bucket, _, key = path.partition("/")
        options: dict[str, Any] = {"prefix": f"{key}/"} if key else {}
        return [found[len(path) + 1 :] for found in self.filesystem.find(bucket, **options)]
