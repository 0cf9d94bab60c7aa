"""The files that a path, a folder or a glob stands for. Any that is left out is named in the log."""

import fnmatch
import glob
import logging
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any

from fsspec.utils import glob_translate

from monolith_torch.data.formats.catalogs import MARKERS, catalog_of, table_root
from monolith_torch.data.formats.file import FORMATS, File, split_suffix
from monolith_torch.errors import InputError
from monolith_torch.io import Location, StoragePath, is_draft, is_hidden

logger = logging.getLogger(__name__)

# Leaving these out would train on a part of the data.
_UNREADABLE_DATA = {
    *(".orc", ".avro", ".arrow", ".feather", ".tfrecord", ".tfrecords", ".libsvm", ".seq"),
    *(".zst", ".zstd", ".snappy", ".lz4", ".lzo", ".deflate", ".br", ".7z"),
}
_DOCUMENT = re.compile(r"readme.*|(licen[cs]e|copying|notice|notes|changelog|makefile)(\.\w+)?", re.I)
# What writers and desktops leave beside data. It holds no rows, so it is logged without a warning.
_BOOKKEEPING = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_\d+|_index\.npy|\.DS_Store|.*\.crc|.*_\$folder\$"
)
_NAMES_SHOWN = 5


class NoFilesError(InputError):
    """There is no data at a path."""


def list_files(url: Location) -> list[File]:
    """In natural order: day_2 before day_10. Folders give their data files, at any depth."""
    location, search = StoragePath(url), _Search()
    name = os.fspath(url) if location.is_local else str(location)
    if location.is_file():
        return [File(location, name)]
    exists = location.exists()
    if exists:
        search.add_folder(location)
    elif glob.has_magic(location.path):
        search.add_pattern(location)
    files = search.files(glob.escape(location.path) if exists else location.path)
    search.report(name)
    if not files:
        problem = "the folder has no data files" if exists else "no such file or folder"
        raise NoFilesError(f"{name}: {problem}")
    return files


def data_members(archive: File) -> list[File]:
    """List an archive's files in natural order, without documents such as a README."""
    found = [file for file in archive.members() if not _is_document(posixpath.basename(file.path))]
    return sorted(found, key=lambda file: _natural(file.path))


class _Search:
    def __init__(self) -> None:
        self._found: dict[str, File] = {}
        self._named: set[str] = set()  # by a pattern, so that they are read whatever their suffix
        self._roots: dict[str, StoragePath] = {}  # folders whose catalog, if any, decides what is read
        self._doubtful: list[str] = []
        self._harmless: list[str] = []

    def add_folder(self, folder: StoragePath) -> None:
        self._add_root(table_root(folder))
        for name in folder.walk():
            entry = folder / name.rstrip("/")
            if entry.name in MARKERS:
                self._add_root(entry.parent)
            elif entry.name.endswith(".metadata.json"):
                self._add_root(entry.parent.parent)
            if is_hidden(entry.name) or _BOOKKEEPING.fullmatch(entry.name):
                self._pass_over(entry)
            else:
                self._found[entry.path] = File.at(entry)

    def add_pattern(self, pattern: StoragePath) -> None:
        root = pattern
        parts: list[str] = []
        while glob.has_magic(root.path) and root.parent is not root:
            root, parts = root.parent, [root.name, *parts]
        for match, is_folder in self._matches(root, parts):
            if is_folder:
                self.add_folder(match)
            else:
                self._add_root(table_root(match.parent))
                self._found[match.path] = File.at(match)
                self._named.add(match.path)

    def files(self, pattern: str) -> list[File]:
        """Return the data files that were found. `pattern` matches the requested files or their folders."""
        for root in self._roots.values():
            self._apply_catalog(root, pattern)
        files = [self._found[path] for path in sorted(self._found, key=_natural)]
        return [file for file in files if file.path in self._named or self._is_data(file)]

    def report(self, name: str) -> None:
        for paths, level in ((self._doubtful, logging.WARNING), (self._harmless, logging.INFO)):
            if paths := sorted(set(paths), key=_natural):
                shown = ", ".join(posixpath.basename(path) for path in paths[:_NAMES_SHOWN])
                more = f" and {len(paths) - _NAMES_SHOWN:,} more" if paths[_NAMES_SHOWN:] else ""
                why = "hidden, or not named like data" if level == logging.WARNING else "not part of the data"
                logger.log(level, "In %s, skipped as %s: %s%s.", name, why, shown, more)

    def _matches(self, folder: StoragePath, parts: list[str]) -> Iterator[tuple[StoragePath, bool]]:
        """A wildcard matches no hidden name. A name that exists, such as run[1], is no wildcard."""
        part, *rest = parts
        if not glob.has_magic(part):
            if rest:
                yield from self._matches(folder / part, rest)
            elif (folder / part).exists():
                yield folder / part, (folder / part).is_folder()
            return
        if part == "**" and rest:
            yield from self._matches(folder, rest)
            rest = parts
        entries = folder.entries()
        is_literal = part in entries
        for name in [part] if is_literal else fnmatch.filter(entries, part):
            if rest and not entries[name]:
                continue
            if name in MARKERS:
                self._add_root(folder)
            if is_hidden(name) and not is_hidden(part):
                self._pass_over(folder / name)
            elif rest:
                yield from self._matches(folder / name, rest)
            else:
                yield folder / name, entries[name]

    def _add_root(self, root: StoragePath) -> None:
        self._roots[root.path] = root

    def _apply_catalog(self, root: StoragePath, pattern: str) -> None:
        if (catalog := catalog_of(root)) is None:
            return
        listed = {entry.path: entry for entry in (root / name for name in catalog.files)}
        inside = posixpath.join(root.path, "")
        for path in [path for path in self._found if path.startswith(inside) and path not in listed]:
            del self._found[path]
            (self._harmless if catalog.has_leftovers else self._doubtful).append(path)
        for entry in _matching((entry for path, entry in listed.items() if path not in self._found), pattern):
            # It may have been committed since the folder was listed.
            if not entry.exists():
                raise InputError(f"{entry} is missing, and {catalog.name} lists it")
            self._found[entry.path] = File.at(entry)

    def _is_data(self, file: File) -> bool:
        name = file.location.name
        suffix, compression = split_suffix(name)
        if suffix in _UNREADABLE_DATA:
            raise InputError(
                f"{file.name} is data in a form that cannot be read ({suffix}): convert it, or choose the "
                "other files with a pattern such as *.parquet"
            )
        if _is_document(name):
            self._harmless.append(file.path)
            return False
        # Hadoop, Athena and Criteo write no suffix, and a rotated log ends in a number.
        is_bare = suffix == "" or suffix[1:2].isdigit()
        # But a zip such as ml-1m.zip is likely the download that the other files came from.
        is_download = compression == "zip" and not re.search(r"\d\.zip$", name, re.I)
        if (
            suffix in FORMATS
            or (is_bare and not is_download)
            or (not compression and file.format == "parquet")
        ):
            return True
        self._doubtful.append(file.path)
        return False

    def _pass_over(self, entry: StoragePath) -> None:
        is_known = entry.name in MARKERS or _BOOKKEEPING.fullmatch(entry.name) or is_draft(entry.name)
        (self._harmless if is_known else self._doubtful).append(entry.path)


def _is_document(name: str) -> bool:
    """Whether it is a README, a licence or the like. A data suffix, as in notes.csv, overrides the name."""
    suffix = split_suffix(name)[0]
    return bool(_DOCUMENT.fullmatch(name)) and (suffix == ".txt" or suffix not in FORMATS)


def _matching(entries: Iterable[StoragePath], pattern: str) -> list[StoragePath]:
    """Those that `pattern` matches, or that lie in a folder that it does."""
    expression = re.compile(glob_translate(re.sub(r"\*{2,}(?=[^/])|(?<=[^/*])\*{2,}", "*", pattern)))
    return [entry for entry in entries if any(map(expression.match, _with_folders(entry.path)))]


def _with_folders(path: str) -> Iterator[str]:
    parts = path.split("/")
    return ("/".join(parts[:depth]) for depth in range(len(parts), 0, -1))


def _natural(path: str) -> tuple[list[Any], str]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", path))], path
