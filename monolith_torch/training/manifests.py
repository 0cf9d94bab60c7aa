"""Manifests: the small files, written last, that commit a snapshot or a delta.

One is named `<number>-<checksum>.json`. So it vouches for itself, and never has to replace another file,
which HDFS cannot do in one step.
"""

import hashlib
import json
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from monolith_torch.errors import CorruptFileError, InputError
from monolith_torch.files import locate
from monolith_torch.table.archive import write_file

_NAME = re.compile(r"\d{10}-[0-9a-f]{16}\.json")


def list_folder(folder: str) -> list[str]:
    """The names in a folder, sorted. One that does not exist is empty."""
    filesystem, path = locate(folder)
    filesystem.invalidate_cache()
    try:
        # Not `isdir` first, to which a server that is down has no such folder: a run would start afresh.
        return sorted(posixpath.basename(name) for name in filesystem.ls(path, detail=False))
    except (FileNotFoundError, NotADirectoryError):
        return []


def list_manifests(folder: str) -> list[str]:
    """Oldest first."""
    return [name for name in list_folder(folder) if _NAME.fullmatch(name)]


def number_of(name: str) -> int:
    return int(name[:10])


def write_manifest(folder: str, number: int, version: int, content: Mapping[str, Any]) -> str:
    text = json.dumps({"format": version, **content}, indent=1).encode()
    name = _name(number, text)
    write_file(folder, f"{name}.draft", text)
    filesystem, path = locate(folder)
    filesystem.mv(f"{path}/{name}.draft", f"{path}/{name}")
    return name


def read_manifest(folder: str, name: str, version: int) -> dict[str, Any]:
    filesystem, path = locate(folder)
    try:
        text = filesystem.cat_file(f"{path}/{name}")
    except FileNotFoundError:
        raise CorruptFileError(f"{folder}/{name} is missing") from None
    if _name(number_of(name), text) != name:
        raise CorruptFileError(f"{folder}/{name} is corrupt: it fails its checksum")
    content = json.loads(text)
    if (found := content.pop("format")) != version:
        raise InputError(f"{folder}/{name} has format {found}, and this version reads {version}: upgrade")
    return content


def _name(number: int, text: bytes) -> str:
    return f"{number:010}-{hashlib.sha256(text).hexdigest()[:16]}.json"
