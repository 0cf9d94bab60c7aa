"""Manifests: the small files, written last, that commit a snapshot or a delta.

A manifest is named `<number>-<checksum>.json`. So it can be verified by itself, and never has to replace
another file, which HDFS cannot do atomically.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from monolith_torch.errors import CorruptFileError, InputError
from monolith_torch.io import StoragePath, final_name

_NAME = re.compile(r"\d{10}-[0-9a-f]{16}\.json")


def list_manifests(folder: str) -> list[str]:
    """Oldest first."""
    return [name for name in StoragePath(folder).entries() if _NAME.fullmatch(name)]


def numbered_names(folder: StoragePath) -> list[str]:
    """The files whose whole name is a ten-digit number, as those of holds and tickets are. Oldest first."""
    return [name for name in folder.entries() if len(name) == 10 and name.isdecimal()]


def number_of(name: str) -> int:
    return int(name[:10])


def write_manifest(folder: str, number: int, version: int, content: Mapping[str, Any]) -> str:
    text = json.dumps({"format": version, **content}, indent=1).encode()
    name = _name(number, text)
    (StoragePath(folder) / name).write_bytes(text)
    return name


def read_manifest(folder: str, name: str, version: int) -> dict[str, Any]:
    try:
        text = (StoragePath(folder) / name).read_bytes()
    except FileNotFoundError:
        raise CorruptFileError(f"{folder}/{name} is missing") from None
    if _name(number_of(name), text) != name:
        raise CorruptFileError(f"{folder}/{name} is corrupt: it fails its checksum")
    content = json.loads(text)
    if (found := content.pop("format")) not in range(1, version + 1):
        raise InputError(
            f"{folder}/{name} has format {found}, and this version reads up to {version}: upgrade"
        )
    return content


def remove_numbered(folders: Iterable[str], is_unwanted: Callable[[str], bool]) -> None:
    """Remove files and their temporary copies by name. Manifests go first, so none lists a missing file."""
    for root in map(StoragePath, dict.fromkeys(folders)):
        for name in sorted(root.entries(), key=lambda name: not _NAME.fullmatch(name)):
            if final_name(name)[:10].isdigit() and is_unwanted(final_name(name)):
                (root / name).remove()


def _name(number: int, text: bytes) -> str:
    return f"{number:010}-{hashlib.sha256(text).hexdigest()[:16]}.json"
