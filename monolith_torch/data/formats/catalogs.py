"""Folders with their own list of valid files, such as Delta Lake tables. Their other files are ignored."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from monolith_torch.data.formats.delta_lake import LOG, live_files
from monolith_torch.data.kafka_dump import MANIFESTS, Manifests
from monolith_torch.errors import InputError, StorageError
from monolith_torch.io import StoragePath

# `encode` writes it last.
ENCODED_MANIFEST, ENCODED_FORMAT = "_manifest.json", 1
_HUDI = ".hoodie"

MARKERS = (LOG, MANIFESTS, ENCODED_MANIFEST, _HUDI)


@dataclass(frozen=True)
class Catalog:
    """`files` are relative to the folder. With `has_leftovers`, it is normal for it to hold others."""

    name: str
    files: Sequence[str]
    has_leftovers: bool


def table_root(folder: StoragePath) -> StoragePath:
    """The folder above any partitions, such as date=2024-01-01."""
    while "=" in folder.name and folder.parent is not folder:
        folder = folder.parent
    # Iceberg keeps its files in data/, beside metadata/.
    return folder.parent if folder.name == "data" and _is_iceberg(folder.parent) else folder


def catalog_of(root: StoragePath) -> Catalog | None:
    names = _names_in(root)
    if _HUDI in names or ("metadata" in names and _is_iceberg(root)):
        raise InputError(
            f"{root} is {'a Hudi' if _HUDI in names else 'an Iceberg'} table, whose folder also holds rows "
            "that were removed: export it as plain Parquet"
        )
    if LOG in names:
        return Catalog(f"the log of the Delta Lake table {root}", live_files(root), has_leftovers=True)
    if MANIFESTS in names and (number := (manifests := Manifests(root.url)).latest()):
        return Catalog(f"the manifest of the dump {root}", manifests.files(number), has_leftovers=True)
    if ENCODED_MANIFEST in names and (files := encoded_files(root)) is not None:
        return Catalog(str(root / ENCODED_MANIFEST), files, has_leftovers=False)
    return None


def encoded_files(folder: StoragePath) -> list[str] | None:
    """The parts that `encode` wrote there. None if it has left no manifest: other tools use the name too."""
    try:
        manifest = json.loads((folder / ENCODED_MANIFEST).read_bytes())
    except (FileNotFoundError, json.JSONDecodeError, UnicodeError):
        return None
    if not isinstance(manifest, dict) or not {"format", "files", "features", "report"} <= manifest.keys():
        return None
    if (found := manifest["format"]) != ENCODED_FORMAT:
        raise InputError(f"{folder} has format {found}, and this version reads {ENCODED_FORMAT}: upgrade")
    return manifest["files"]


def _is_iceberg(root: StoragePath) -> bool:
    return any(name.endswith(".metadata.json") for name in _names_in(root / "metadata"))


def _names_in(folder: StoragePath) -> list[str]:
    """List a folder, or give nothing if access is denied: it may be above the folder that the user named."""
    try:
        return list(folder.entries())
    except StorageError:
        return []
