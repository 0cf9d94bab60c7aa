"""Fetching a public archive into the user's cache."""

import http.client
import os
import shutil
import tempfile
import urllib.request
import zipfile
import zlib
from pathlib import Path

from tqdm.auto import tqdm

from monolith_torch.errors import InputError


def cached_zip(url: str) -> Path:
    """The local copy of a zip archive. It takes its name only once every member has passed its checksum."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "monolith_torch"
    path = folder / url.rpartition("/")[2]
    if path.exists():
        return path
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
            partial = Path(scratch) / path.name
            _fetch(url, partial)
            with zipfile.ZipFile(partial) as archive:
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"{damaged} is damaged")
            partial.replace(path)
    except (OSError, http.client.HTTPException, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"could not download {url} ({error}): fetch it yourself and pass its path"
        ) from error
    return path


def _fetch(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=30) as response, path.open("wb") as file:
        with tqdm.wrapattr(response, "read", total=response.length, desc=path.name, disable=None) as counted:
            shutil.copyfileobj(counted, file)
        file.flush()
        os.fsync(file.fileno())
