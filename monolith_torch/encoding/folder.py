"""The output folder. A running job leaves a marker in it, so the next job can clean up after a kill."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from monolith_torch.data.formats.catalogs import ENCODED_MANIFEST, encoded_files
from monolith_torch.encoding.index import INDEX_FILE
from monolith_torch.errors import InputError
from monolith_torch.io import Location, StoragePath, final_name, is_draft

_MARK = "_unfinished_encode"
_WORK = re.compile(rf"part-\d{{5,}}\.(parquet|libsvm)|{re.escape(INDEX_FILE)}|_staging-[0-9a-f]{{32}}")


@dataclass(frozen=True)
class OutputFolder:
    """One job's claim on a folder. A later job overwrites the marker, which makes `check` raise."""

    path: StoragePath
    job: str

    @property
    def staging(self) -> StoragePath:
        return self.path / f"_staging-{self.job}"

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        with (self.path / name).create() as file:
            yield file
            self.check()

    def check(self) -> None:
        with suppress(FileNotFoundError):
            if (self.path / _MARK).read_bytes() == self.job.encode():
                return
        raise InputError(f"another `encode` has taken {self.path} over")


@contextmanager
def output_folder(url: Location) -> Iterator[OutputFolder]:
    """A folder that is new, empty, or holds only the work of a job that did not finish."""
    path = StoragePath(url)
    names = path.entries()
    if ENCODED_MANIFEST in names and encoded_files(path) is not None:
        raise InputError(f"{path} holds a finished output, and `encode` never overwrites: name a new folder")
    others = [name for name in names if final_name(name) != _MARK and not (_MARK in names and _is_work(name))]
    if others or path.is_file():
        found = f"holds {others[0]}" if others else "is a file"
        raise InputError(f"{path} {found}, and `encode` never overwrites: name a new folder")
    folder = OutputFolder(path, uuid.uuid4().hex)
    (path / _MARK).write_bytes(folder.job.encode())
    _remove_work(path)
    try:
        yield folder
    except BaseException:
        with suppress(OSError):
            folder.check()
            if not (path / ENCODED_MANIFEST).exists():
                _remove_work(path)
            (path / _MARK).remove()
        raise
    (path / _MARK).remove()


def _is_work(name: str) -> bool:
    final = final_name(name)
    return bool(_WORK.fullmatch(final)) or (is_draft(name) and final in (_MARK, ENCODED_MANIFEST))


def _remove_work(path: StoragePath) -> None:
    for name in filter(_is_work, path.entries()):
        (path / name).remove_tree()
