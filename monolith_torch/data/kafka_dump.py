"""The manifests of a dump: which Parquet files it holds, and the offsets that they cover.

Manifests are numbered from 1 and never change. As in a Fenwick tree, manifest n lists the files of the last
`n & -n` commits. So n commits store O(n log n) names, and any state of the dump is read from log n manifests.
"""

import json
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from monolith_torch.data.source import Position
from monolith_torch.errors import CorruptFileError, StorageError, TakenOverError
from monolith_torch.io import Location, StoragePath

MANIFESTS = "_manifests"
DATA_FILE = re.compile(r"\w+=[\dT-]+/part-(?P<number>\d+)-[0-9a-f]+\.parquet")

_FORMAT = 1


@dataclass(frozen=True)
class PinnedDump:
    """A dump as it was at one commit. Its files hold exactly the records that come before `position`.

    Args:
        number: The number of the commit's manifest.
        topic: The name of the topic that was dumped.
        files: The URLs of the Parquet files, oldest first. There may be none.
        position: The next offset of each partition. Pass it as `start` to `Trainer.fit_online`.
    """

    number: int
    topic: str
    files: tuple[str, ...]
    position: Position


def pin_dump(url: Location, number: int | None = None) -> PinnedDump | None:
    """Get the files of a dump and the Kafka offsets at which they end, as of one commit.

    A dump is the Parquet copy of a topic that `dump` writes. Train on its files and then on the topic from
    its position, and each record is used exactly once.

    Args:
        url: The folder of the dump, local or at a URL.
        number: The commit to read, counting from 1. By default, the latest.

    Returns:
        The dump's `number`, `topic`, `files` and `position`, or None if `url` holds no dump.

    Raises:
        InputError: If the commit's manifest is missing or damaged.
        StorageError: If the folder cannot be read from its storage.
    """
    manifests = Manifests(url)
    number = number or manifests.latest()
    if not number:
        return None
    manifest = manifests.read(number)
    files = tuple((manifests.root / name).url for name in manifests.files(number))
    return PinnedDump(number, manifest["topic"], files, manifest["position"])


class Manifests:
    def __init__(self, url: Location) -> None:
        self.root = StoragePath(url)
        self.folder = self.root / MANIFESTS

    def latest(self) -> int:
        """0 where there is none."""
        try:
            names = self.folder.entries()
        except StorageError:
            # Whoever may read one file need not be allowed to list what would lie below it.
            if self.root.is_file():
                return 0
            raise
        return max(
            (int(found[1]) for name in names if (found := re.fullmatch(r"(\d+)\.json", name))), default=0
        )

    def read(self, number: int) -> dict[str, Any]:
        try:
            manifest = json.loads(self._path(number).read_bytes())
            if manifest["format"] != _FORMAT:
                raise ValueError(f"it has format {manifest['format']}, and this version reads {_FORMAT}")
            if not all(map(DATA_FILE.fullmatch, manifest["files"])):
                raise ValueError("it names a file that no dump writes")
            return {name: manifest[name] for name in ("topic", "position", "files")}
        except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
            cause = "it is missing" if isinstance(error, FileNotFoundError) else error
            raise CorruptFileError(f"{self.root}: manifest {number} cannot be read: {cause}") from error

    def files(self, number: int, after: int = 0) -> list[str]:
        """The files that the commits in (after, number] added, oldest first, relative to the root."""
        return [name for part in reversed(list(_chain(number, after))) for name in self.read(part)["files"]]

    def commit(self, number: int, topic: str, position: Position, new_files: Sequence[str]) -> None:
        """Add manifest `number` in one step, or fail if another writer has."""
        files = [*self.files(number - 1, after=number & (number - 1)), *new_files]
        token = uuid.uuid4().hex
        manifest = {"format": _FORMAT, "token": token, "topic": topic, "position": position, "files": files}
        content = json.dumps(manifest).encode()
        if self._path(number).claim(content) != content:
            raise TakenOverError(f"{self.root}: another dump job has taken over this folder")

    def _path(self, number: int) -> StoragePath:
        return self.folder / f"{number:010}.json"


def _chain(number: int, after: int) -> Iterator[int]:
    while number > after:
        yield number
        number &= number - 1
