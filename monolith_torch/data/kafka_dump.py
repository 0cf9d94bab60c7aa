"""The manifests of a dump: which Parquet files it holds, and the offsets that they cover.

Manifests are numbered from 1 and never change. As in a Fenwick tree, manifest n lists the files of the last
`n & -n` commits. So n commits store O(n log n) names, and any state of the dump is read from log n manifests.
"""

import json
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fsspec.core import split_protocol
from fsspec.implementations.local import LocalFileSystem

from monolith_torch.data.source import Position
from monolith_torch.errors import CorruptFileError, InputError
from monolith_torch.files import Location, locate

DATA_FILE = re.compile(r"\w+=[\dT-]+/part-(?P<number>\d+)-[0-9a-f]+\.parquet")

_FORMAT = 1


class TakenOverError(InputError):
    """A later dump job has committed to the same folder."""


@dataclass(frozen=True)
class PinnedDump:
    """`files` hold exactly the records of `topic` that lie before `position`. There may be none yet."""

    number: int
    topic: str
    files: tuple[str, ...]
    position: Position


def pin_dump(url: Location, number: int | None = None) -> PinnedDump | None:
    """The dump at `url` as of manifest `number`, or of its latest. None where `url` is not a dump."""
    manifests = Manifests(url)
    number = number or manifests.latest()
    if not number:
        return None
    manifest = manifests.read(number)
    root = os.fspath(url).rstrip("/") if split_protocol(os.fspath(url))[0] else manifests.root
    files = tuple(f"{root}/{name}" for name in manifests.files(number))
    return PinnedDump(number, manifest["topic"], files, manifest["position"])


class Manifests:
    def __init__(self, url: Location) -> None:
        self.fs, root = locate(url)
        self.root = root.rstrip("/")
        self._url = url

    def latest(self) -> int:
        """0 where there is none."""
        self.fs.invalidate_cache()
        try:
            # Not `isdir`, to which a server that is down is no dump: the topic would be read from its start.
            names = self.fs.ls(f"{self.root}/_manifests", detail=False)
        except FileNotFoundError:
            return 0
        except (NotADirectoryError, PermissionError):
            if self.fs.isfile(self.root):
                return 0
            raise
        return max(
            (int(found[1]) for name in names if (found := re.search(r"/(\d+)\.json$", name))), default=0
        )

    def read(self, number: int) -> dict[str, Any]:
        try:
            manifest = json.loads(self.fs.cat_file(self._path(number)))
            if manifest["format"] != _FORMAT:
                raise ValueError(f"it has format {manifest['format']}, and this version reads {_FORMAT}")
            if not all(map(DATA_FILE.fullmatch, manifest["files"])):
                raise ValueError("it names a file that no dump writes")
            return {name: manifest[name] for name in ("topic", "position", "files")}
        except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
            cause = "it is missing" if isinstance(error, FileNotFoundError) else error
            raise CorruptFileError(f"{self._url}: manifest {number} cannot be read: {cause}") from error

    def files(self, number: int, after: int = 0) -> list[str]:
        """The files that the commits in (after, number] added, oldest first, relative to the root."""
        return [name for part in reversed(list(_chain(number, after))) for name in self.read(part)["files"]]

    def commit(self, number: int, topic: str, position: Position, new_files: Sequence[str]) -> None:
        """Add manifest `number` in one step, or fail if another writer has."""
        files = [*self.files(number - 1, after=number & (number - 1)), *new_files]
        token = uuid.uuid4().hex
        manifest = {"format": _FORMAT, "token": token, "topic": topic, "position": position, "files": files}
        content = json.dumps(manifest).encode()
        draft, path = self.write_draft(content), self._path(number)
        # Onto a name that is taken, a rename raises, does nothing or overwrites, by file system.
        with suppress(FileExistsError):
            if isinstance(self.fs, LocalFileSystem):
                os.link(draft, path)
            elif not self.fs.exists(path):
                self.fs.mv(draft, path)
        if self.fs.exists(draft):
            self.fs.rm_file(draft)
        if self.fs.cat_file(path) != content:
            raise TakenOverError(f"{self._url}: another dump job has taken over this folder")

    def write_draft(self, content: bytes) -> str:
        """Store a file where readers do not look, and return its path."""
        path = f"{self.root}/_manifests/{uuid.uuid4().hex}.draft"
        with self.fs.open(path, "wb") as file:
            file.write(content)
            if isinstance(self.fs, LocalFileSystem):
                file.flush()
                os.fsync(file.fileno())
        return path

    def _path(self, number: int) -> str:
        return f"{self.root}/_manifests/{number:010}.json"


def _chain(number: int, after: int) -> Iterator[int]:
    while number > after:
        yield number
        number &= number - 1
